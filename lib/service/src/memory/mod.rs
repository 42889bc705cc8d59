//! The memory that clients make the process hold, in its own heap and in the kernel.

mod budget;
mod socket_queues;

pub use budget::{Account, Reservation, is_overrun, limit, set_limit, spare, used};
pub use socket_queues::{SocketQueues, UNCOUNTED_BYTES};
