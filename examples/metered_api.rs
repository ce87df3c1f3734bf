//! A client for an API that limits both requests and tokens, where a call's tokens are known only
//! from its answer. It reserves an estimate, waits its turn, and settles the difference.

use std::error::Error;
use std::thread;
use std::time::{Duration, Instant};

use dripgate::{Decision, DirectLimiter};

/// The most that a call may generate, which is what makes an estimate possible.
const MOST_OUTPUT_TOKENS: u64 = 400;
const PATIENCE: Duration = Duration::from_secs(30);

struct Client {
    requests: DirectLimiter,
    tokens: DirectLimiter,
}

impl Client {
    /// Returns the tokens that the call was billed.
    fn complete(&self, prompt_tokens: u64) -> Result<u64, Decision> {
        let estimate = self.tokens.wait(prompt_tokens + MOST_OUTPUT_TOKENS);
        let receipt = estimate.within(PATIENCE).blocking()?;
        if let Err(refusal) = self.requests.wait(1).within(PATIENCE).blocking() {
            receipt.refund();
            return Err(refusal);
        }
        let billed = simulated_provider(prompt_tokens);
        receipt.settle(billed);
        Ok(billed)
    }
}

/// Takes a moment, and bills the prompt and an answer of some length.
fn simulated_provider(prompt_tokens: u64) -> u64 {
    thread::sleep(Duration::from_millis(20));
    prompt_tokens + fastrand::Rng::with_seed(prompt_tokens).u64(20..=MOST_OUTPUT_TOKENS)
}

fn main() -> Result<(), Box<dyn Error>> {
    let client = Client {
        requests: DirectLimiter::new("600/min burst 5".parse()?),
        tokens: DirectLimiter::new("120000/min burst 2000".parse()?),
    };
    let started = Instant::now();
    let work = |worker: u64| -> Result<u64, Decision> {
        let mut total = 0;
        for prompt_tokens in (1..=5).map(|call| 100 * call + worker) {
            let billed = client.complete(prompt_tokens)?;
            let seconds = started.elapsed().as_secs_f64();
            println!("{seconds:5.2} s  worker {worker} was billed {billed} tokens");
            total += billed;
        }
        Ok(total)
    };
    let total = thread::scope(|scope| {
        let workers = [1, 2, 3].map(|worker| scope.spawn(move || work(worker)));
        workers.into_iter().map(|worker| worker.join().expect("no panic")).sum::<Result<u64, _>>()
    })?;
    println!("{total} tokens in {:.2?} under {}", started.elapsed(), client.tokens.policy());
    Ok(())
}
