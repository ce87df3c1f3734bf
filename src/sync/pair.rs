//! Two words that change together, by one 16-byte compare-and-swap.
//!
//! Each word can also be loaded alone, which is as cheap as any load. Rust has no model for atomics
//! of two sizes at one address, so this rests on what x86-64 and AArch64 guarantee.

#[cfg(target_arch = "x86_64")]
pub(crate) use x86_64::{AtomicPair, detect_processor};

#[cfg(not(target_arch = "x86_64"))]
pub(crate) use portable::AtomicPair;

/// Written out, because Rust's baseline for x86-64 lacks `cmpxchg16b` and would call it indirectly.
#[cfg(target_arch = "x86_64")]
mod x86_64 {
    use std::arch::asm;
    use std::arch::x86_64::__m128i;
    use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

    /// Intel and AMD promise that a 16-byte load is atomic only where there is AVX. It is noted here
    /// because std's own test can make a call. Relaxed: `false` only costs time.
    static HAS_AVX: AtomicBool = AtomicBool::new(false);

    pub(crate) fn detect_processor() {
        if !HAS_AVX.load(Ordering::Relaxed) {
            HAS_AVX.store(std::is_x86_feature_detected!("avx"), Ordering::Relaxed);
        }
    }

    #[derive(Default)]
    #[repr(C, align(16))]
    pub(crate) struct AtomicPair([AtomicU64; 2]);

    impl AtomicPair {
        #[inline]
        pub(crate) fn load_half(&self, half: usize, order: Ordering) -> u64 {
            self.0[half % 2].load(order)
        }

        /// Both words at one instant. It acquires.
        #[inline]
        pub(crate) fn load(&self) -> [u64; 2] {
            if !HAS_AVX.load(Ordering::Relaxed) {
                crate::sync::hint::rarely();
                return self.exchange([0; 2], [0; 2]).0;
            }
            let both: __m128i;
            // SAFETY: the address is that of `self`, which has 16 bytes and is aligned to them.
            unsafe {
                asm!("movdqa {}, [{}]", out(xmm_reg) both, in(reg) self, options(nostack, preserves_flags));
                std::mem::transmute::<__m128i, [u64; 2]>(both)
            }
        }

        /// Sequentially consistent.
        #[inline]
        pub(crate) fn compare_exchange(&self, current: [u64; 2], new: [u64; 2]) -> bool {
            self.exchange(current, new).1
        }

        /// Sets `bits` in the first word. Sequentially consistent.
        #[inline]
        pub(crate) fn set_bits(&self, bits: u64) {
            self.0[0].fetch_or(bits, Ordering::SeqCst);
        }

        #[inline]
        fn exchange(&self, [mut low, mut high]: [u64; 2], new: [u64; 2]) -> ([u64; 2], bool) {
            let swapped: u8;
            // SAFETY: the address is that of `self`, which has 16 bytes, is aligned to them and is
            // atomic. The compiler keeps `rbx` for itself, so it is put back.
            unsafe {
                asm!(
                    "xchg r8, rbx",
                    "lock cmpxchg16b [rdi]",
                    "sete cl",
                    "mov rbx, r8",
                    in("rdi") self,
                    inout("r8") new[0] => _,
                    in("rcx") new[1],
                    lateout("cl") swapped,
                    inout("rax") low,
                    inout("rdx") high,
                    options(nostack),
                );
            }
            ([low, high], swapped != 0)
        }
    }
}

#[cfg(not(target_arch = "x86_64"))]
mod portable {
    use std::sync::atomic::Ordering;

    use portable_atomic::AtomicU128;

    #[derive(Default)]
    #[repr(transparent)]
    pub(crate) struct AtomicPair(AtomicU128);

    fn join([low, high]: [u64; 2]) -> u128 {
        u128::from(high) << 64 | u128::from(low)
    }

    impl AtomicPair {
        #[inline]
        pub(crate) fn load_half(&self, half: usize, order: Ordering) -> u64 {
            // An older AArch64 loads 16 bytes only by writing them back.
            #[cfg(all(target_arch = "aarch64", target_endian = "little"))]
            // SAFETY: the half lies inside `self` and is aligned, and every access to it is atomic.
            return unsafe {
                let half = self.0.as_ptr().cast::<u64>().add(half % 2);
                std::sync::atomic::AtomicU64::from_ptr(half).load(order)
            };
            #[cfg(not(all(target_arch = "aarch64", target_endian = "little")))]
            return (self.0.load(order) >> (64 * (half % 2))) as u64;
        }

        /// Both words at one instant. It acquires.
        #[inline]
        pub(crate) fn load(&self) -> [u64; 2] {
            let both = self.0.load(Ordering::Acquire);
            [both as u64, (both >> 64) as u64]
        }

        /// Sequentially consistent.
        #[inline]
        pub(crate) fn compare_exchange(&self, current: [u64; 2], new: [u64; 2]) -> bool {
            // Relaxed on failure: the loser reads afresh.
            let (current, new) = (join(current), join(new));
            self.0.compare_exchange(current, new, Ordering::SeqCst, Ordering::Relaxed).is_ok()
        }

        /// Sets `bits` in the first word. Sequentially consistent.
        #[inline]
        pub(crate) fn set_bits(&self, bits: u64) {
            self.0.fetch_or(bits.into(), Ordering::SeqCst);
        }
    }
}
