//! Replaces the program of a pinned link.
#![expect(unsafe_code, reason = "aya cannot update a cgroup link")]

use std::ffi::CString;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

// From `enum bpf_cmd` in linux/bpf.h.
const BPF_OBJ_GET: libc::c_int = 7;
const BPF_LINK_UPDATE: libc::c_int = 29;

/// The update is atomic: each system call meets either the old program or the new one.
pub(crate) fn update(pin: &Path, program: BorrowedFd<'_>) -> io::Result<()> {
    let path = CString::new(pin.as_os_str().as_bytes())?;
    let link = bpf(BPF_OBJ_GET, &(path.as_ptr() as u64))?;
    // SAFETY: the kernel has just made this descriptor, and nothing else holds it.
    let link = unsafe { OwnedFd::from_raw_fd(link) };
    bpf(BPF_LINK_UPDATE, &[link.as_raw_fd(), program.as_raw_fd()])?;
    Ok(())
}

/// `attributes` holds the leading fields of the command's `union bpf_attr`.
fn bpf<T>(command: libc::c_int, attributes: &T) -> io::Result<i32> {
    // SAFETY: both commands only read their attributes, and the kernel treats omitted fields as zero.
    let result = unsafe {
        libc::syscall(
            libc::SYS_bpf,
            command,
            std::ptr::from_ref(attributes),
            size_of::<T>(),
        )
    };
    if result < 0 {
        Err(io::Error::last_os_error())
    } else {
        Ok(result as i32)
    }
}
