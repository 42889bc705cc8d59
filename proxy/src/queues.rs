//! Counts what is queued for a connection's slow peers against `--buffer-size`.

use std::pin::Pin;
use std::task::Context;

use service::memory::{self, Account, SocketQueues, UNCOUNTED_BYTES};
use transport::Stream;

use crate::outcome::{Outcome, Side};

/// While memory is plentiful, this much may be queued unmeasured. Counting each 60 KB answer while it
/// is in flight would cost a twentieth of relaying it.
const MAX_UNCOUNTED_BYTES: usize = 128 << 10;

/// A connection whose peers keep up has no account, and so costs no memory here.
#[derive(Default)]
pub(crate) struct Queues {
    /// What each side has sent since the last measurement.
    unmeasured: [u32; 2],
    account: Option<Box<QueueAccount>>,
}

struct QueueAccount {
    /// By the side that sends.
    directions: [SocketQueues; 2],
    evicted: Pin<Box<dyn Future<Output = ()>>>,
}

impl Queues {
    /// `count` bytes have gone from `from`, which is `source`, to `to`.
    pub(crate) fn on_forwarded(&mut self, source: Side, count: usize, from: &Stream, to: &Stream) {
        let bytes = match count {
            // What the source sends next will queue in the kernel, with no event.
            _ if to.is_blocked() => count.max(MAX_UNCOUNTED_BYTES),
            0 => from.buffered(),
            _ => count,
        };
        let unmeasured = &mut self.unmeasured[source as usize];
        *unmeasured = unmeasured.saturating_add(bytes as u32);
    }

    /// Call it each time that the task has run. It fails if the connection must give way.
    pub(crate) fn measure(
        &mut self,
        cx: &mut Context,
        client: &Stream,
        target: &Stream,
    ) -> Result<(), Outcome> {
        let paths = [(client, target), (target, client)];
        if self.account.is_none() {
            let uncounted = (memory::spare() / 4096).clamp(UNCOUNTED_BYTES, MAX_UNCOUNTED_BYTES);
            for (unmeasured, (source, stream)) in self.unmeasured.iter_mut().zip(paths) {
                if (*unmeasured as usize) < uncounted {
                    continue;
                } else if stream.is_blocked() || stream.unacked() + source.buffered() >= uncounted {
                    self.account.get_or_insert_with(QueueAccount::open);
                } else {
                    *unmeasured = 0;
                }
            }
        }
        let Some(account) = &mut self.account else {
            return Ok(());
        };
        for (at, (source, stream)) in paths.into_iter().enumerate() {
            let queues = &mut account.directions[at];
            queues.on_written(std::mem::take(&mut self.unmeasured[at]) as usize);
            queues.poll_measure_relayed(cx, source, stream);
        }
        let is_evicted = account.evicted.as_mut().poll(cx).is_ready();
        if is_evicted || account.directions.iter().all(SocketQueues::is_idle) {
            self.account = None;
        }
        match is_evicted {
            true => Err(Outcome::Evicted),
            false => Ok(()),
        }
    }
}

impl QueueAccount {
    fn open() -> Box<Self> {
        let account = Account::open();
        Box::new(Self {
            directions: [(); 2].map(|()| SocketQueues::new(&account)),
            evicted: Box::pin(async move { account.evicted().await }),
        })
    }
}
