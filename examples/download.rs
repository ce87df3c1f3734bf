//! A download paced in bytes: any reader, wrapped so that each chunk waits for its turn.

use std::io::{self, Read};
use std::time::Instant;

use dripgate::DirectLimiter;

/// Readers that hold clones of one limiter share its bandwidth.
struct Paced<R> {
    source: R,
    limiter: DirectLimiter,
}

impl<R: Read> Read for Paced<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // Charged afterwards, since a read may be short. A chunk above the burst can be waited for.
        let length = self.source.read(buffer)?;
        self.limiter.wait(length as u64).blocking().map_err(io::Error::other)?;
        Ok(length)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let limiter = DirectLimiter::new("2_000_000/s burst 16_384".parse()?);
    // Stands in for a socket or a response body.
    let mut download = Paced { source: io::repeat(0), limiter };

    let (started, mut bytes) = (Instant::now(), 0);
    for _ in 0..4 {
        bytes += io::copy(&mut download.by_ref().take(1_000_000), &mut io::sink())?;
        let seconds = started.elapsed().as_secs_f64();
        println!("{seconds:4.2} s  {bytes} bytes  {:.3} MB/s", bytes as f64 / seconds / 1e6);
    }
    Ok(())
}
