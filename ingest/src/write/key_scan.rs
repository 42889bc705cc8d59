//! What `--replace` must know first: which SKUs Redis holds, and which of them the file lacks.

use anyhow::anyhow;
use foldhash::HashSet;
use inventory::Catalogue;
use inventory::format::{KEY_PREFIX, split_key};

use super::connection::NodeConnection;
use super::error::WriteError;

pub struct KeyScan {
    /// How many SKUs Redis holds.
    pub stored: usize,
    /// How many of them would be left with no record.
    pub emptied: usize,
    /// Those that the file does not name.
    pub absent: Vec<Box<[u8]>>,
}

impl KeyScan {
    pub async fn run(
        primaries: &[NodeConnection],
        catalogue: &Catalogue,
    ) -> Result<Self, WriteError> {
        // SCAN gives each view of a SKU, and may give it more than once.
        let mut is_stored = vec![false; catalogue.skus().len()];
        let mut absent = HashSet::default();
        let pattern = format!("{KEY_PREFIX}*");
        for primary in primaries {
            let mut cursor = 0;
            loop {
                let mut scan = redis::pipe();
                scan.cmd("SCAN").arg(cursor);
                scan.arg(&["MATCH", &pattern, "TYPE", "hash", "COUNT", "1000"]);
                let reply = primary.send_checked(&scan).await?.swap_remove(0);
                let malformed = |_| {
                    anyhow!(
                        "Redis at {} sent a malformed reply to SCAN",
                        primary.address
                    )
                };
                let (next, keys): (u64, Vec<Vec<u8>>) = redis::from_redis_value(reply)
                    .map_err(malformed)
                    .map_err(WriteError::Fatal)?;
                for (name, _) in keys.iter().filter_map(|key| split_key(key)) {
                    match catalogue.get(name) {
                        Some(sku) => is_stored[sku.id() as usize] = true,
                        None => _ = absent.insert(Box::from(name)),
                    }
                }
                cursor = next;
                if cursor == 0 {
                    break;
                }
            }
        }
        let named = || catalogue.skus().filter(|sku| is_stored[sku.id() as usize]);
        Ok(Self {
            stored: absent.len() + named().count(),
            emptied: absent.len() + named().filter(|sku| sku.records().next().is_none()).count(),
            absent: absent.into_iter().collect(),
        })
    }
}
