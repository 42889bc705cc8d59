//! Keeps a process within `ctl`'s reach while it is replaced, and while it drains after that.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use tokio::runtime::Handle;
use tokio::task::spawn_local;
use transport::net::Address;

use super::listeners::{Bound, Listeners};
use crate::client::{CONTROL_LISTENER, ListenerSpec};
use crate::control::handover_path;
use crate::control::server::{Control, Via};
use crate::server::Server;

/// While it lives, the control socket is the successor's, and this process has one of its own.
pub(super) struct Handover<S> {
    control: Arc<Control<S>>,
    path: Option<PathBuf>,
    _listener: Listeners,
}

impl<S: Server> Handover<S> {
    /// `path` is the control socket's.
    pub(super) fn begin(control: &Arc<Control<S>>, path: Option<&Path>) -> Self {
        control.is_replacing.store(true, SeqCst);
        let mut path = path.map(|path| handover_path(path, std::process::id()));
        let spec = (path.clone()).map(|it| ListenerSpec::new(CONTROL_LISTENER, Address::Unix(it)));
        let mut listener = Listeners::default();
        match listener.bind(spec.as_slice(), Vec::new()) {
            Ok(bound) => (bound.into_iter())
                .for_each(|it| open_control(&mut listener, it, control, Via::HandoverSocket)),
            Err(fault) => {
                tracing::warn!("`ctl` will not reach this process once it is replaced: {fault:#}");
                path = None;
            }
        }
        Self {
            control: control.clone(),
            path,
            _listener: listener,
        }
    }
}

impl<S> Drop for Handover<S> {
    fn drop(&mut self) {
        self.control.is_replacing.store(false, SeqCst);
        if let Some(path) = &self.path {
            let _ = std::fs::remove_file(path);
        }
    }
}

pub(super) fn open_control<S: Server>(
    listeners: &mut Listeners,
    bound: Bound,
    control: &Arc<Control<S>>,
    via: Via,
) {
    let control = control.clone();
    listeners.open(bound, &Handle::current(), move |accepted| {
        spawn_local(control.clone().serve(accepted.socket, via));
    });
}
