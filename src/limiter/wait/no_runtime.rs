//! Without a timer, `.await` fails to compile with an error that names the features to turn on.
//! With no impl at all, the compiler would advise the user to remove the `.await`.

use std::pin::Pin;
use std::task::{Context, Poll};

use crate::{Decision, Permit, PermitWait, Receipt, Wait};

/// A bound on the wait itself would get the compiler's own message in place of the one below.
#[derive(Debug)]
pub struct Dripgate;

/// Nothing implements it. The lifetime keeps the compiler from rejecting the bounds below as false.
#[diagnostic::on_unimplemented(
    message = "to `.await` a wait, turn on dripgate's `tokio` or `any-runtime` feature",
    label = "dripgate was built without a timer",
    note = "run `cargo add dripgate --features tokio`, or `--features any-runtime` for another executor",
    note = "outside async code, call `.blocking()`, which needs no feature"
)]
pub trait RuntimeFeature<'a> {
    fn absent() -> !;
}

macro_rules! needs_runtime {
    ($wait:ty, $admitted:ty) => {
        #[doc(hidden)]
        impl Future for $wait
        where
            for<'a> Dripgate: RuntimeFeature<'a>,
        {
            type Output = Result<$admitted, Decision>;

            fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
                Dripgate::absent()
            }
        }
    };
}

needs_runtime!(Wait, Receipt);
needs_runtime!(PermitWait, Permit);
