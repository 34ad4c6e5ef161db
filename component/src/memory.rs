//! Keeps the C library's allocator from holding on to the peaks of a burst.
#![expect(unsafe_code, reason = "the allocator has no safe interface for this")]

/// Call it before any thread starts. Each would otherwise get a heap of its own, with free space of its own.
pub fn use_one_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

pub fn release_free() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it may be called at any time, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
