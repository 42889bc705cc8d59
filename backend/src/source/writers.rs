//! Whether a file is open for writing.
//!
//! `/proc` shows only the processes that this user may inspect. inotify shows the writes of any
//! user or container, but only those made since the file was first watched. So both are asked.

use std::fs;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};

pub struct Writers {
    path: PathBuf,
    /// `None` if the user has run out of inotify instances.
    inotify: Option<OwnedFd>,
    /// The watch of the file that has been written to, and not closed since.
    unclosed: Mutex<Option<i32>>,
}

impl Writers {
    pub fn of(path: &Path) -> Self {
        Self {
            path: path.to_owned(),
            inotify: inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).ok(),
            unclosed: Mutex::default(),
        }
    }

    pub fn any(&self) -> bool {
        self.has_unclosed_write() || fs::canonicalize(&self.path).is_ok_and(|it| has_writer(&it))
    }

    fn has_unclosed_write(&self) -> bool {
        let Some(inotify) = &self.inotify else {
            return false;
        };
        // The path may lead to another file by now. The same file keeps its watch.
        let flags = WatchFlags::MODIFY | WatchFlags::CLOSE_WRITE;
        let Ok(watch) = inotify::add_watch(inotify, &self.path, flags) else {
            return false;
        };
        let mut unclosed = self.unclosed.lock().unwrap_or_else(PoisonError::into_inner);
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut events = inotify::Reader::new(inotify, &mut buffer);
        while let Ok(event) = events.next() {
            if event.wd() == watch || event.events().contains(ReadFlags::QUEUE_OVERFLOW) {
                *unclosed = event.events().contains(ReadFlags::MODIFY).then_some(watch);
            }
        }
        *unclosed == Some(watch)
    }
}

/// A link in `/proc/PID/fd` has the permissions with which its file was opened.
fn has_writer(file: &Path) -> bool {
    let entries = |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten();
    let own_id = std::process::id();
    let is_other_process = |name: &str| name.parse().is_ok_and(|id: u32| id != own_id);
    entries("/proc".into())
        .filter(|entry| entry.file_name().to_str().is_some_and(is_other_process))
        .flat_map(|process| entries(process.path().join("fd")))
        .filter(|link| fs::read_link(link.path()).is_ok_and(|target| target == file))
        .any(|link| (link.metadata()).is_ok_and(|it| it.permissions().mode() & 0o200 != 0))
}
