//! What metrics call a limiter. Those without a name are numbered, or their series would collide.

use std::any::Any;
use std::borrow::Cow;
use std::sync::{Arc, Mutex, Weak};

use crate::sync::unpoisoned;

const UNNAMED: &str = "default";

/// The holder of one number. Addresses serve as identities.
struct Holder {
    recorder: usize,
    /// Of the limiter's name, which its clones share.
    limiter: usize,
    /// Once this is gone the number is free, so that a rebuilt limiter carries on its series.
    state: Weak<dyn Any + Send + Sync>,
}

static HOLDERS: Mutex<Vec<Holder>> = Mutex::new(Vec::new());

/// The label of the limiter that owns `name` and `state`. Unnamed ones are `default`, `default-2`
/// and so on, in the order in which the current recorder first hears of them.
pub(crate) fn label<'a>(name: &'a str, state: &Arc<impl Any + Send + Sync>) -> Cow<'a, str> {
    if name != UNNAMED {
        return name.into();
    }
    let recorder = super::current_recorder();
    let own = Holder { recorder, limiter: name.as_ptr().addr(), state: Arc::downgrade(state) as _ };
    let mut holders = unpoisoned(HOLDERS.lock());
    let mut peers: Vec<_> = holders.iter_mut().filter(|it| it.recorder == recorder).collect();
    let position = peers.iter().position(|it| it.limiter == own.limiter);
    let position = position.or_else(|| peers.iter().position(|it| it.state.strong_count() == 0));
    let position = position.unwrap_or(peers.len());
    match peers.get_mut(position) {
        Some(holder) => **holder = own,
        None => holders.push(own),
    }
    if position == 0 { name.into() } else { format!("{name}-{}", position + 1).into() }
}
