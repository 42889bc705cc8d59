//! Reads all records of one node. Replies are scanned as they arrive, so one hash is held at a time.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use everyhop_redis::{Address, Reply, Scanner, Socket};
use foldhash::HashSet;
use inventory::format::{KEY_PREFIX, View, is_marked_out_of_stock, split_key};
use redis::Pipeline;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::timeout;

use super::line::{Lines, is_in_stock};
use crate::store::{REPLY_TIMEOUT, Store, StoreError, scan_command};

/// Pages grow up to this many bytes of replies, which Redis may have to buffer.
const PAGE_BYTES: usize = 1 << 20;
const MAX_PAGE_KEYS: usize = 1_000;

type Hash = BTreeMap<Vec<u8>, Vec<u8>>;

pub async fn export(store: &Store, address: &Address, lines: &mut Lines<'_>) -> Result<()> {
    let mut node = Node {
        socket: store.dialer().dial(address).await?,
        address,
        scanner: Scanner::default(),
        read_buf: Vec::new(),
        start: 0,
        bytes: 0,
    };
    let pattern = format!("{KEY_PREFIX}*{}", View::Full.key_suffix());
    let mut page_keys = 8;
    let mut is_scanning = true;
    node.send(redis::pipe().add_command(scan_command(0, &pattern, page_keys)))
        .await?;

    // The commands for each page are sent before the replies for the last are read.
    let mut asked: Vec<Vec<u8>> = Vec::new();
    let mut recent = HashSet::default();
    while is_scanning || !asked.is_empty() {
        let mut next = Vec::new();
        if is_scanning {
            let cursor;
            (cursor, next) = node.next_reply(parse_page).await??;
            // SCAN repeats its latest keys when Redis shrinks its table.
            next.retain(|sku| !recent.contains(sku));
            if !next.is_empty() {
                recent = asked.iter().chain(&next).cloned().collect();
            }
            let mut commands = Pipeline::new();
            is_scanning = cursor != 0;
            if is_scanning {
                commands.add_command(scan_command(cursor, &pattern, page_keys));
            }
            for sku in &next {
                commands.hgetall(View::Availability.key(sku));
                commands.hgetall(View::Full.key(sku));
            }
            node.send(&commands).await?;
        }
        for sku in std::mem::replace(&mut asked, next) {
            if !node.export_sku(lines).await? {
                export_disagreeing_sku(store, address, &sku, lines).await?;
            }
        }
        let fitting = page_keys * PAGE_BYTES / std::mem::take(&mut node.bytes).max(1);
        page_keys = fitting.clamp(1, MAX_PAGE_KEYS.min(page_keys + page_keys.div_ceil(2)));
    }
    Ok(())
}

/// The views may have been read on both sides of a write, so they are read until they stay the same.
async fn export_disagreeing_sku(
    store: &Store,
    address: &Address,
    sku: &[u8],
    lines: &mut Lines<'_>,
) -> Result<()> {
    let node = (store.connection_to(address).await).map_err(StoreError::into_cause)?;
    let mut reads = Pipeline::new();
    for view in [
        View::Full,
        View::Availability,
        View::Full,
        View::Availability,
    ] {
        reads.hgetall(view.key(sku));
    }
    loop {
        let replies = node.send(&reads).await.map_err(StoreError::into_cause)?;
        StoreError::check(&replies, address).map_err(StoreError::into_cause)?;
        let hashes: Vec<Hash> = replies
            .into_iter()
            .flat_map(redis::from_redis_value)
            .collect();
        let [full, availability, again @ ..] = &hashes[..] else {
            bail!("Redis at {address} sent a malformed reply");
        };
        if again == &hashes[..2] {
            return full.iter().try_for_each(|(location, json)| {
                let availability = availability.get(location).map(Vec::as_slice);
                lines.write_reconciled([sku, location], json, availability)
            });
        }
    }
}

/// The next cursor, and the SKUs.
fn parse_page(reply: Reply) -> Result<(u64, Vec<Vec<u8>>)> {
    let mut strings = reply.strings();
    let cursor = strings
        .next()
        .and_then(|text| str::from_utf8(text).ok()?.parse().ok());
    let skus = strings.filter_map(split_key).map(|(sku, _)| sku.to_vec());
    Ok((
        cursor.context("Redis sent a malformed reply to SCAN")?,
        skus.collect(),
    ))
}

struct Node<'a> {
    socket: Box<dyn Socket>,
    address: &'a Address,
    scanner: Scanner,
    read_buf: Vec<u8>,
    /// Where the next reply starts in `read_buf`.
    start: usize,
    /// Of replies, since this was last reset.
    bytes: usize,
}

impl Node<'_> {
    /// Reads both views of the next SKU, and writes its records if the views agree.
    async fn export_sku(&mut self, lines: &mut Lines<'_>) -> Result<bool> {
        let out_of_stock = self.next_reply(|reply| {
            let pairs = reply
                .pairs()
                .filter(|(_, json)| is_marked_out_of_stock(json));
            pairs
                .map(|(location, _)| location.to_vec())
                .collect::<HashSet<_>>()
        });
        let out_of_stock = out_of_stock.await?;
        let write = |reply: Reply| {
            let agrees =
                |(location, json)| is_in_stock(json) == Some(!out_of_stock.contains(location));
            if !reply.pairs().all(agrees) {
                return Ok(false);
            }
            (reply.pairs().try_for_each(|(_, json)| lines.write(json))).map(|()| true)
        };
        self.next_reply(write).await?
    }

    async fn send(&mut self, commands: &Pipeline) -> Result<()> {
        let sending = async {
            self.socket
                .write_all(&commands.get_packed_pipeline())
                .await?;
            self.socket.flush().await
        };
        let sent = timeout(REPLY_TIMEOUT, sending).await.map_err(Into::into);
        sent.flatten().with_context(|| self.failed())
    }

    async fn next_reply<T>(&mut self, parse: impl FnOnce(Reply) -> T) -> Result<T> {
        loop {
            if let Some(reply) = self.scanner.scan(&self.read_buf[self.start..])? {
                if let Some(error) = reply.error() {
                    return Err(StoreError::of(error, self.address).into_cause());
                }
                self.start += reply.raw.len();
                self.bytes += reply.raw.len();
                return Ok(parse(reply));
            }
            self.read_buf.drain(..std::mem::take(&mut self.start));
            self.read_buf.reserve(256 << 10);
            let read = timeout(REPLY_TIMEOUT, self.socket.read_buf(&mut self.read_buf)).await;
            let len = read
                .map_err(Into::into)
                .flatten()
                .with_context(|| self.failed())?;
            ensure!(len > 0, "Redis at {} closed the connection", self.address);
        }
    }

    fn failed(&self) -> String {
        format!("the connection to Redis at {} failed", self.address)
    }
}
