//! What `--replace` must know first: which SKUs Redis holds, and which of them the file lacks.

use anyhow::{Result, anyhow};
use foldhash::HashSet;
use inventory::Catalogue;
use inventory::format::{KEY_PREFIX, split_key};

use super::Writer;
use super::error::Setback;

pub struct Census {
    /// How many SKUs Redis holds.
    pub stored: usize,
    /// How many of them would be left with no record.
    pub emptied: usize,
    /// Those that the file does not name.
    pub absent: Vec<Box<[u8]>>,
}

impl Writer {
    pub async fn census(&mut self, catalogue: &Catalogue) -> Result<Census> {
        let mut patience = self.patience();
        loop {
            match self.scan(catalogue).await {
                Ok(census) => return Ok(census),
                Err(setback) => self.recover(setback, &mut patience).await?,
            }
        }
    }

    async fn scan(&mut self, catalogue: &Catalogue) -> Result<Census, Setback> {
        // SCAN gives each view of a SKU, and may give it more than once.
        let mut is_stored = vec![false; catalogue.skus().len()];
        let mut absent = HashSet::default();
        let shards = self.topology.iter().flat_map(|topology| topology.shards());
        for primary in shards
            .map(|shard| shard.primary.clone())
            .collect::<Vec<_>>()
        {
            let link = self.link(&primary).await?;
            let mut cursor = 0;
            loop {
                let mut scan = redis::pipe();
                scan.cmd("SCAN").arg(cursor);
                scan.arg((
                    "MATCH",
                    format!("{KEY_PREFIX}*"),
                    "TYPE",
                    "hash",
                    "COUNT",
                    1000,
                ));
                let reply = link.demand(&scan).await?.swap_remove(0);
                let (next, keys): (u64, Vec<Vec<u8>>) = redis::from_redis_value(reply)
                    .map_err(|_| Setback::Fatal(anyhow!("Redis at {primary} garbled a SCAN")))?;
                for (name, _) in keys.iter().filter_map(|key| split_key(key)) {
                    match catalogue.get(name) {
                        Some(sku) => is_stored[sku.id() as usize] = true,
                        None => drop(absent.insert(Box::from(name))),
                    }
                }
                cursor = next;
                if cursor == 0 {
                    break;
                }
            }
        }
        let named = || catalogue.skus().filter(|sku| is_stored[sku.id() as usize]);
        Ok(Census {
            stored: absent.len() + named().count(),
            emptied: absent.len() + named().filter(|sku| sku.records().next().is_none()).count(),
            absent: absent.into_iter().collect(),
        })
    }
}
