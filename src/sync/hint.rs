//! Hints to the processor and the kernel, and the cycle counter. None reads or changes memory.

/// Marks a branch whose registers and layout should give way to the other's.
#[cold]
#[inline]
pub(crate) fn rarely() {}

/// For a large value that goes to or comes from a call on a rare branch. That call needs it in
/// memory, and this copy lets the other branches keep theirs in registers.
#[inline(always)]
pub(crate) fn apart<T: Copy>(value: T) -> T {
    *std::hint::black_box(&value)
}

/// Starts loading the cache line that holds `address`.
#[inline]
pub(crate) fn prefetch<T>(address: *const T) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch cannot fault, and SSE is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: a prefetch cannot fault and changes no register or flag.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}

/// The cycle counter on x86-64 and AArch64, and 0 elsewhere.
#[inline]
pub(crate) fn ticks() -> u64 {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the instruction has no operands, and is part of x86-64.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: the register is readable from user space, and reading it changes nothing else.
    return unsafe {
        let ticks;
        std::arch::asm!("mrs {}, cntvct_el0", out(reg) ticks, options(nostack, preserves_flags));
        ticks
    };
    #[cfg(not(all(any(target_arch = "x86_64", target_arch = "aarch64"), not(miri))))]
    0
}

/// Waits for earlier loads. Reading the cycle counter is not a memory access, so without this the
/// processor may do it first.
#[inline]
pub(crate) fn finish_loads() {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: the fence has no operands, and SSE2 is part of x86-64.
    unsafe {
        std::arch::x86_64::_mm_lfence();
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: the barriers have no operands and change no register or flag.
    unsafe {
        std::arch::asm!("dsb ld", "isb", options(nostack, preserves_flags));
    }
}

#[cfg(not(dripgate_loom))]
pub(crate) const HUGE_PAGE: usize = 2 << 20;

/// Asks for huge pages behind memory that is not yet touched. A refusal changes only the speed.
#[cfg(not(dripgate_loom))]
pub(crate) fn advise_huge_pages(start: *mut u8, size: usize) {
    #[cfg(all(target_os = "linux", not(miri)))]
    {
        let skipped = start.align_offset(HUGE_PAGE);
        let length = size.saturating_sub(skipped) / HUGE_PAGE * HUGE_PAGE;
        if length > 0 {
            // SAFETY: this advice leaves the contents of any range alone.
            unsafe {
                libc::madvise(start.wrapping_add(skipped).cast(), length, libc::MADV_HUGEPAGE)
            };
        }
    }
    let _ = (start, size);
}
