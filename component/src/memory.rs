//! Makes the C library's allocator give memory back after a burst.
#![expect(unsafe_code, reason = "the allocator has no safe interface for this")]

/// Limits malloc to one arena, because each arena keeps its own free memory. Call it before any thread starts.
pub fn use_one_arena() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it only sets a number in the allocator.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Returns free heap memory to the kernel.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it may be called at any time, and touches only memory that is free.
    unsafe {
        libc::malloc_trim(0);
    }
}
