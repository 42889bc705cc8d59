//! The embedded store: an inventory file, rendered once and served from memory.

use inventory::{Catalogue, Record};

use super::batch::batch_bytes;
use crate::query::{Query, SkuIndex};

pub struct Fetch {
    query: Query,
    next: SkuIndex,
}

impl Fetch {
    pub fn new(query: Query) -> Self {
        Self { query, next: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.next == self.query.sku_count()
    }

    /// The next batch of comma-prefixed records.
    pub fn next_records(&mut self, catalogue: &Catalogue) -> Vec<u8> {
        let limit = batch_bytes();
        // The records are found first, so that the chunk is allocated once.
        let mut batch =
            Vec::with_capacity(usize::from(self.query.sku_count() - self.next).min(128) * 8);
        let mut size = 0;
        while size < limit && !self.is_done() {
            let add = |record| {
                let json = Record::json(record, self.query.view());
                size += 1 + json.len();
                batch.push(json);
            };
            match catalogue.get(self.query.sku(self.next)) {
                Some(sku) if self.query.is_filtered() => self
                    .query
                    .locations()
                    .filter_map(|at| sku.at(at))
                    .for_each(add),
                Some(sku) => sku.records().for_each(add),
                None => {}
            }
            self.next += 1;
        }
        let mut bytes = Vec::with_capacity(size + 2);
        for record in batch {
            bytes.push(b',');
            bytes.extend_from_slice(record);
        }
        bytes
    }
}
