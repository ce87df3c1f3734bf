//! Draws `docs/algorithms.svg` from the limiter's answers. `REDRAW=1 cargo test --test manual` saves it.

use std::time::Duration;
use std::{env, fs};

use dripgate::{Algorithm, DirectLimiter, ManualClock, Policy};

/// Calls in each second: a burst on either side of a window's end, then a steady overload.
const CALLS: &str = "00000000090900000000111111111111111111111111100000000";
const POLICIES: [(&str, &str); 5] = [
    ("Token bucket", "6/10s"),
    ("Leaky bucket", "leaky-bucket 6/10s"),
    ("Fixed window", "fixed-window 6/10s"),
    ("Sliding counter", "sliding-counter 6/10s"),
    ("Sliding log", "sliding-log 6/10s"),
];

const LEFT: usize = 170;
const TOP: usize = 44;
const SECOND_WIDTH: usize = 11;
const CALL_HEIGHT: usize = 7;
const ROW_HEIGHT: usize = 78;
const ADMITTED: &str = r##"fill="#1f6fb2" stroke="#1f6fb2""##;
const REFUSED: &str = r##"fill="white" stroke="#c2410c""##;

#[derive(Clone, Copy, Default)]
struct Second {
    admitted: usize,
    refused: usize,
}

/// A queued call is counted in the second in which it goes.
fn answers(policy: Policy) -> Vec<Second> {
    let clock = ManualClock::new();
    let limiter = DirectLimiter::builder(policy).clock(clock.clone()).build().unwrap();
    let mut seconds = vec![Second::default(); CALLS.len()];
    for (second, calls) in CALLS.chars().enumerate() {
        clock.set(Duration::from_secs(second as u64));
        for _ in 0..calls.to_digit(10).unwrap() {
            let answer = match policy.algorithm() {
                Algorithm::LeakyBucket => limiter.reserve(1),
                _ => limiter.acquire(1),
            };
            match answer {
                Ok(receipt) => seconds[second + receipt.delay().as_secs() as usize].admitted += 1,
                Err(_) => seconds[second].refused += 1,
            }
        }
    }
    seconds
}

fn call(x: usize, y: usize, style: &str) -> String {
    format!(r#"<rect x="{x}" y="{y}" width="7" height="4" {style}/>"#)
}

fn text(x: usize, y: usize, style: &str, words: &str) -> String {
    format!(r#"<text x="{x}" y="{y}" {style}>{words}</text>"#)
}

fn line((x1, y1): (usize, usize), (x2, y2): (usize, usize)) -> String {
    format!(r##"<path d="M{x1} {y1}L{x2} {y2}" stroke="#d0d7de"/>"##)
}

fn picture() -> String {
    let (right, bottom) = (LEFT + CALLS.len() * SECOND_WIDTH, TOP + POLICIES.len() * ROW_HEIGHT);
    let (width, height) = (right + 16, bottom + 32);
    let mut svg = vec![
        format!(
            r##"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">"##
        ),
        r#"<rect width="100%" height="100%" rx="8" fill="white"/>"#.into(),
        call(LEFT, 20, ADMITTED),
        text(LEFT + 14, 26, "", "an admitted call, when it goes"),
        call(LEFT + 250, 20, REFUSED),
        text(LEFT + 264, 26, "", "a refused call"),
    ];
    for second in (0..CALLS.len()).step_by(10) {
        let x = LEFT + second * SECOND_WIDTH;
        svg.push(line((x, TOP), (x, bottom + 4)));
        svg.push(text(x, bottom + 20, r#"text-anchor="middle""#, &format!("{second} s")));
    }
    for (row, (name, policy)) in POLICIES.into_iter().enumerate() {
        let (seconds, base) = (answers(policy.parse().unwrap()), TOP + (row + 1) * ROW_HEIGHT);
        let admitted: usize = seconds.iter().map(|second| second.admitted).sum();
        let refused: usize = seconds.iter().map(|second| second.refused).sum();
        svg.push(line((16, base), (right, base)));
        svg.push(text(16, base - 30, r#"font-weight="bold""#, name));
        svg.push(text(16, base - 12, "", &format!("admits {admitted} of {}", admitted + refused)));
        for (second, Second { admitted, refused }) in seconds.into_iter().enumerate() {
            svg.extend((1..=admitted + refused).map(|nth| {
                let style = if nth <= admitted { ADMITTED } else { REFUSED };
                call(LEFT + second * SECOND_WIDTH + 2, base - nth * CALL_HEIGHT, style)
            }));
        }
    }
    svg.join("\n") + "\n</svg>\n"
}

#[test]
fn the_picture_shows_how_each_algorithm_treats_the_same_traffic() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/algorithms.svg");
    if env::var_os("REDRAW").is_some() {
        fs::write(path, picture()).unwrap();
    }
    let saved = fs::read_to_string(path).unwrap().replace('\r', "");
    assert!(saved == picture(), "the answers have changed; run with REDRAW=1 and look at {path}");
}
