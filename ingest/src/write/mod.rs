//! Makes Redis, standalone or Cluster, hold a catalogue. Every step compares before it writes,
//! so any step can be repeated: after a redirect, an outage or an interrupted run.

mod batches;
mod connection;
mod error;
mod key_scan;
mod plan;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use anyhow::{Result, anyhow};
use certs::{Files, Policy};
use futures_util::future;
use indicatif::ProgressBar;

use batches::{Backlog, Progress, work_through};
use connection::Link;
use error::{Patience, Setback};
pub use plan::{Changes, Goal};

use everyhop_redis::{Address, Dialer, Discovery, RedisArgs, Topology};
use inventory::Catalogue;

pub struct Settings {
    pub redis: RedisArgs,
    pub allow_plaintext: bool,
    pub dry_run: bool,
    /// Whether an outage is waited out however long it lasts.
    pub endless: bool,
}

pub struct Writer {
    settings: Settings,
    files: Files,
    dialer: Arc<Dialer>,
    discovery: Discovery,
    topology: Option<Topology>,
    links: HashMap<Address, Link>,
    pub changes: Changes,
    /// The SKUs that were left alone because a key of theirs is not a hash.
    pub refused: u64,
}

impl Writer {
    /// Validates the flags and reads their files. It opens no connection.
    pub fn new(settings: Settings) -> Result<Self> {
        let (files, dialer) = load(&settings)?;
        Ok(Self {
            settings,
            files,
            discovery: Discovery::new(dialer.clone()),
            dialer,
            topology: None,
            links: HashMap::new(),
            changes: Changes::default(),
            refused: 0,
        })
    }

    /// Finds the nodes. A Redis that turns us away at the start is a mistake, not an outage.
    pub async fn connect(&mut self) -> Result<()> {
        let mut patience = self.patience();
        loop {
            match self.discovery.topology().await {
                Ok(topology) => {
                    self.topology = Some(topology);
                    patience.progressed();
                    return Ok(());
                }
                Err(error) if self.settings.endless && error.is::<std::io::Error>() => {
                    patience.bear(Setback::Outage(error)).await?;
                }
                Err(error) => return Err(error),
            }
        }
    }

    /// Writes a catalogue. With `exclusive`, its SKUs lose the locations that it does not give them.
    pub async fn store(
        &mut self,
        catalogue: &Catalogue,
        exclusive: bool,
        bar: &ProgressBar,
    ) -> Result<()> {
        let goal = |number| {
            let sku = catalogue.sku(number as u32);
            Goal {
                name: sku.name().as_bytes(),
                sku: Some(sku),
                exclusive,
            }
        };
        self.reach(catalogue.skus().len(), goal, bar).await
    }

    /// Reaches the goals numbered `0..count`.
    pub async fn reach<'a>(
        &mut self,
        count: usize,
        goal: impl Fn(usize) -> Goal<'a>,
        bar: &ProgressBar,
    ) -> Result<()> {
        let mut backlog = Backlog::from([(None, (0..count).collect())]);
        let mut patience = self.patience();
        let mut open = count;
        while open > 0 {
            let setback = self.round(&mut backlog, &goal, bar).await;
            let left = backlog.values().map(Vec::len).sum();
            if std::mem::replace(&mut open, left) > left {
                patience.progressed();
            }
            if let Some(setback) = setback {
                self.recover(setback, &mut patience).await?;
            }
        }
        Ok(())
    }

    /// Offers each open goal to its node, all nodes at once. Returns the gravest setback.
    async fn round<'a>(
        &mut self,
        backlog: &mut Backlog,
        goal: &impl Fn(usize) -> Goal<'a>,
        bar: &ProgressBar,
    ) -> Option<Setback> {
        let mut total = Progress::default();
        let Some(topology) = &self.topology else {
            return Some(Setback::Outage(anyhow!("no node has answered yet")));
        };
        let mut by_shard = vec![Vec::new(); topology.shards().len()];
        for number in backlog.remove(&None).unwrap_or_default() {
            match topology.shard_of(goal(number).name) {
                Some(shard) => by_shard[shard].push(number),
                None => total.defer(&[number], Setback::Outage(anyhow!("no node serves a slot"))),
            }
        }
        for (shard, numbers) in topology.shards().iter().zip(by_shard) {
            if !numbers.is_empty() {
                let route = Some((shard.primary.clone(), false));
                backlog.entry(route).or_default().extend(numbers);
            }
        }

        let mut shares = Vec::new();
        for (route, numbers) in backlog.drain() {
            let Some((address, asking)) = route else {
                continue;
            };
            match self.link(&address).await {
                Ok(link) => shares.push(work_through(link, asking, numbers, goal, bar)),
                Err(setback) => total.defer(&numbers, setback),
            }
        }
        for progress in future::join_all(shares).await {
            total.merge(progress);
        }
        self.changes += total.changes;
        self.refused += total.refused;
        *backlog = total.backlog;
        total.setback
    }

    /// Prepares the next attempt, or fails if there is to be none.
    async fn recover(&mut self, setback: Setback, patience: &mut Patience) -> Result<()> {
        if setback.gravity() > 0 {
            // A name may lead to another server now, and a feed outlives its certificates.
            self.links.clear();
            if self.files.stamps_now() != *self.files.stamps_when_read()
                && let Ok((files, dialer)) = load(&self.settings)
            {
                self.discovery = Discovery::new(dialer.clone());
                (self.files, self.dialer) = (files, dialer);
            }
        }
        patience.bear(setback).await?;
        // If no node answers, the next attempt reports why.
        if let Ok(topology) = self.discovery.topology().await {
            self.topology = Some(topology);
        }
        Ok(())
    }

    async fn link(&mut self, address: &Address) -> Result<Link, Setback> {
        Ok(match self.links.entry(address.clone()) {
            Entry::Occupied(known) => known.get().clone(),
            Entry::Vacant(new) => {
                let link = Link::open(&self.dialer, address, self.settings.dry_run).await?;
                new.insert(link).clone()
            }
        })
    }

    fn patience(&self) -> Patience {
        Patience::new(self.settings.endless)
    }
}

fn load(settings: &Settings) -> Result<(Files, Arc<Dialer>)> {
    let (mut files, policy) = (Files::default(), Policy::default());
    let dialer = Dialer::load(
        &settings.redis,
        &mut files,
        &policy,
        settings.allow_plaintext,
    )?;
    Ok((files, Arc::new(dialer)))
}
