//! What only Linux offers: the sizes of a socket's queues, and a peek offset.

use std::os::fd::AsRawFd;

use tokio::net::TcpStream;

/// No safe wrapper offers this ioctl.
#[expect(unsafe_code)]
pub(crate) fn send_queue_len(socket: &TcpStream) -> usize {
    let mut count: libc::c_int = 0;
    // SAFETY: the descriptor is open while `socket` is borrowed, and TIOCOUTQ writes one int.
    unsafe { libc::ioctl(socket.as_raw_fd(), libc::TIOCOUTQ, &raw mut count) };
    usize::try_from(count).unwrap_or(0)
}

/// No safe wrapper offers this option.
#[expect(unsafe_code)]
pub(crate) fn receive_queue_memory(socket: &TcpStream) -> usize {
    // SO_MEMINFO is an array that starts with SK_MEMINFO_RMEM_ALLOC, cut to the size asked for.
    let mut bytes: u32 = 0;
    let mut size = size_of_val(&bytes) as libc::socklen_t;
    let value = (&raw mut bytes).cast();
    let level = libc::SOL_SOCKET;
    let name = libc::SO_MEMINFO;
    // SAFETY: the descriptor is open while `socket` is borrowed, and `value` has `size` bytes.
    unsafe { libc::getsockopt(socket.as_raw_fd(), level, name, value, &raw mut size) };
    bytes as usize
}

/// Makes each MSG_PEEK resume where the last one ended. No safe wrapper offers this option.
#[expect(unsafe_code)]
pub(crate) fn enable_peek_offset(socket: &TcpStream) -> bool {
    let offset: libc::c_int = 0;
    let value = (&raw const offset).cast();
    let size = size_of_val(&offset) as _;
    let level = libc::SOL_SOCKET;
    let name = libc::SO_PEEK_OFF;
    // SAFETY: the descriptor is open while `socket` is borrowed, and `value` has `size` bytes.
    unsafe { libc::setsockopt(socket.as_raw_fd(), level, name, value, size) == 0 }
}
