//! Counts a socket's queues against its account. The kernel holds them, and a container's memory
//! limit includes them.

use std::pin::Pin;
use std::rc::Rc;
use std::task::Context;
use std::time::Duration;

use tokio::time::{Instant, Sleep, sleep};
use transport::Stream;

use super::budget::{Account, Reservation};

/// This much may be queued unmeasured, so that short messages cost no system call.
pub const UNCOUNTED_BYTES: usize = 16 << 10;
const MIN_RECHECK: Duration = Duration::from_millis(20);
const MAX_RECHECK: Duration = Duration::from_millis(320);

pub struct SocketQueues {
    reservation: Reservation,
    /// Written since the last measurement.
    unmeasured: usize,
    /// Set while anything is counted, since a queue drains without notice.
    recheck: Option<(Pin<Box<Sleep>>, Duration)>,
    /// The socket's own `TCP_NOTSENT_LOWAT`, while a shortage of memory has lowered it.
    #[cfg(target_os = "linux")]
    normal_lowat: Option<u32>,
}

impl SocketQueues {
    pub fn new(account: &Rc<Account>) -> Self {
        Self {
            reservation: account.reserve(0),
            unmeasured: 0,
            recheck: None,
            #[cfg(target_os = "linux")]
            normal_lowat: None,
        }
    }

    pub fn on_written(&mut self, bytes: usize) {
        self.unmeasured += bytes;
    }

    /// Whether the queues were long when they were last measured.
    pub fn is_counted(&self) -> bool {
        self.recheck.is_some()
    }

    /// Whether it can be dropped with nothing to count or to undo.
    pub fn is_idle(&self) -> bool {
        #[cfg(target_os = "linux")]
        if self.normal_lowat.is_some() {
            return false;
        }
        !self.is_counted()
    }

    /// Call it each time that the connection's task has run.
    pub fn poll_measure(&mut self, context: &mut Context, stream: &Stream) {
        self.poll_measure_relayed(context, stream, stream);
    }

    /// The same, where `source` is not read for as long as `stream` takes nothing.
    pub fn poll_measure_relayed(
        &mut self,
        context: &mut Context,
        source: &Stream,
        stream: &Stream,
    ) {
        let recheck = self.recheck.as_mut();
        let is_due = recheck.is_some_and(|(timer, _)| timer.as_mut().poll(context).is_ready());
        if !is_due && self.unmeasured < UNCOUNTED_BYTES {
            return;
        }
        self.unmeasured = 0;
        // A peer that does not read can also fill the receive queue, which then is not read either.
        let may_be_full = is_due || stream.is_blocked();
        let unread = may_be_full.then(|| source.receive_queue_memory());
        let queued = stream.unacked() + source.buffered() + unread.unwrap_or(0);
        #[cfg(target_os = "linux")]
        self.set_lowat(stream);
        if queued < UNCOUNTED_BYTES {
            self.recheck = None;
            return self.reservation.resize(0);
        }
        self.reservation.resize(queued);
        let first = || (Box::pin(sleep(MIN_RECHECK)), MIN_RECHECK);
        let (timer, interval) = self.recheck.get_or_insert_with(first);
        if is_due {
            *interval = MAX_RECHECK.min(*interval * 2);
            timer.as_mut().reset(Instant::now() + *interval);
        }
        let _ = timer.as_mut().poll(context);
    }

    /// While memory is short, the kernel takes little more than the peer is ready for.
    #[cfg(target_os = "linux")]
    fn set_lowat(&mut self, stream: &Stream) {
        let socket = socket2::SockRef::from(stream.socket());
        match (self.normal_lowat, super::budget::spare()) {
            (None, 0) => {
                self.normal_lowat = socket.tcp_notsent_lowat().ok();
                let _ = socket.set_tcp_notsent_lowat(UNCOUNTED_BYTES as u32);
            }
            (Some(normal), 1..) => {
                self.normal_lowat = None;
                let _ = socket.set_tcp_notsent_lowat(normal);
            }
            _ => {}
        }
    }
}
