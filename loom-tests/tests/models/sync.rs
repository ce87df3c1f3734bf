//! What the clock's interpolator needs of `sync`: loom's atomics, behind constructors that are `const`.

use std::sync::OnceLock;

use loom::sync::atomic::{self, Ordering};

pub mod statics {
    pub use loom::sync::atomic::fence;

    pub use super::{AtomicBool, AtomicU64};
}

pub mod hint {
    pub fn finish_loads() {}
}

macro_rules! made_on_first_use {
    ($name:ident, $value:ty) => {
        pub struct $name($value, OnceLock<atomic::$name>);

        impl $name {
            pub const fn new(value: $value) -> Self {
                Self(value, OnceLock::new())
            }

            fn atomic(&self) -> &atomic::$name {
                self.1.get_or_init(|| atomic::$name::new(self.0))
            }

            pub fn load(&self, order: Ordering) -> $value {
                self.atomic().load(order)
            }

            pub fn store(&self, value: $value, order: Ordering) {
                self.atomic().store(value, order);
            }

            pub fn swap(&self, value: $value, order: Ordering) -> $value {
                self.atomic().swap(value, order)
            }
        }
    };
}

made_on_first_use!(AtomicBool, bool);
made_on_first_use!(AtomicU64, u64);
