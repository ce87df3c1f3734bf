//! The cost of each call on one thread, to compare before and after a change.

use std::hint::black_box;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use dripgate::{DirectLimiter, Limiter, check_all};

const ADMITS: &str = "1/s burst 2000000000";
const KEYS: u64 = 1_000;

fn keyed(policy: &str) -> Limiter<u64> {
    Limiter::builder(policy.parse().unwrap()).max_keys(KEYS as usize).build().unwrap()
}

/// Times `call` on each key in turn.
fn over_keys<R>(criterion: &mut Criterion, name: &str, mut call: impl FnMut(&u64) -> R) {
    let mut keys = (0..KEYS).cycle();
    criterion.bench_function(name, |bencher| bencher.iter(|| keys.next().map(|key| call(&key))));
}

fn algorithms(criterion: &mut Criterion) {
    for (name, policy) in [
        ("token bucket", ADMITS),
        ("token bucket, refused", "1/h"),
        ("leaky bucket", "leaky-bucket 1000000000/s"),
        ("fixed window", "fixed-window 100000/s"),
        ("sliding counter", "sliding-counter 100000/s"),
        ("sliding log", "sliding-log 1000/ms"),
    ] {
        let limiter = keyed(policy);
        over_keys(criterion, name, |key| limiter.check(key).is_allowed());
    }
}

fn operations(criterion: &mut Criterion) {
    let (limiter, direct) = (keyed(ADMITS), DirectLimiter::new("4000000000/s".parse().unwrap()));
    let now = limiter.now();
    over_keys(criterion, "direct", |_| direct.check().is_allowed());
    over_keys(criterion, "check_at", |key| limiter.check_at(key, 1, black_box(now)).is_allowed());
    over_keys(criterion, "peek", |key| limiter.peek(key).remaining());
    over_keys(criterion, "acquire and settle", |key| limiter.acquire(key, 2).unwrap().settle(1));
    over_keys(criterion, "two limits", |key| {
        check_all([limiter.limit(key), direct.limit()], 1).is_allowed()
    });

    let keys: Vec<_> = (0..64).collect();
    let batch = || {
        let calls = keys.iter().map(|key| (key, 1));
        limiter.check_batch(calls, |_, decision| _ = black_box(decision.is_allowed()));
    };
    let mut group = criterion.benchmark_group("batch");
    group.throughput(Throughput::Elements(64)).bench_function("64", |bencher| bencher.iter(batch));
}

criterion_group!(benches, algorithms, operations);
criterion_main!(benches);
