//! Something to put under load, and the line-up of all of them.

use std::collections::BTreeMap;
use std::net::SocketAddr;

use anyhow::Result;

use crate::admin::{self, Clocks};
use crate::load::{Endpoint, Script, Sessions};
use crate::procfs::Family;
use crate::report::Part;
use crate::workload::{Answer, Http, Mode, Workload};

#[derive(Clone)]
pub struct Contender {
    pub label: String,
    /// None for a URL.
    pub mode: Option<Mode>,
    pub endpoint: Endpoint,
    /// A URL has one, under None.
    pub scripts: Vec<(Option<Answer>, Script)>,
    pub speaks: Vec<Http>,
    /// The processes whose CPU and memory are charged to it.
    pub parts: BTreeMap<Part, Family>,
    pub memory_at_rest: BTreeMap<Part, u64>,
    pub backend_admin: Option<SocketAddr>,
}

impl Contender {
    /// None if it cannot run `workload`.
    pub fn script(&self, workload: Workload) -> Option<&Script> {
        let (_, script) = self
            .scripts
            .iter()
            .find(|(answer, _)| *answer == workload.answer)?;
        self.speaks.contains(&workload.http).then_some(script)
    }

    pub fn memory(&self) -> BTreeMap<Part, u64> {
        self.parts
            .iter()
            .filter_map(|(part, family)| Some((*part, family.resident_bytes()?)))
            .collect()
    }

    pub async fn backend_clocks(&self) -> Result<Clocks> {
        match self.backend_admin {
            Some(address) => admin::clocks(address).await,
            None => Ok(Clocks::default()),
        }
    }

    /// The sessions that its backend has accepted, and those that it has opened.
    pub async fn backend_sessions(&self) -> Result<(Sessions, Sessions)> {
        match self.backend_admin {
            Some(address) => admin::sessions(address).await,
            None => Ok(Default::default()),
        }
    }
}

/// The contenders, and which are compared with which. Pairs are places in `contenders`.
#[derive(Default)]
pub struct LineUp {
    pub contenders: Vec<Contender>,
    /// Each is a contender, and the one that it is measured against.
    pub pairs: Vec<(usize, usize)>,
    /// A copy, and its original.
    pub control: Option<(usize, usize)>,
    /// What the reader should know about how they are measured.
    pub caveats: Vec<String>,
}

impl LineUp {
    pub fn add_control(&mut self, mut copy: Contender, original: usize) {
        copy.label = format!("{} (control)", self.contenders[original].label);
        self.control = Some((self.contenders.len(), original));
        self.contenders.push(copy);
    }
}
