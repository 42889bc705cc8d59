//! Finds the record in a JSON object: the object itself, or the row of a Debezium change event.

use anyhow::{Context, Result, bail};

use super::object::Object;

pub struct Event<'a> {
    /// The members that are the record's columns.
    pub row: Object<'a>,
    /// The objects around the row, innermost first. Flags may name their members too.
    pub envelopes: Vec<Object<'a>>,
    pub is_delete: bool,
    /// The row before an update.
    before: Option<&'a str>,
}

impl<'a> Event<'a> {
    /// `None` for a tombstone, and for an event that concerns no row.
    pub fn of(object: Object<'a>, sku_column: &str) -> Result<Option<Self>> {
        let mut event = Self {
            row: object,
            envelopes: Vec::new(),
            is_delete: false,
            before: None,
        };
        let lacks_sku = |object: &Object| object.get(sku_column).is_none();
        // Kafka Connect's JSON converter puts each value beside its schema.
        if let Some(payload) = event.row.get("payload")
            && (event.row.get("schema").is_some() || event.row.keys.len() == 1)
            && lacks_sku(&event.row)
        {
            if payload == "null" {
                return Ok(None);
            }
            event.enter(payload).context("the payload")?;
        }
        let row = &event.row;
        let op = row.get("op").filter(|_| lacks_sku(row));
        let [before, after] = ["before", "after"].map(|key| op.and_then(|_| row.get(key)));
        match op {
            Some("\"m\"") if row.get("source").is_some() => return Ok(None),
            Some("\"t\"") if row.get("source").is_some() => bail!(
                "the table was truncated, which a feed cannot apply; load a snapshot with --replace"
            ),
            Some("\"d\"") if before.or(after).is_some() => {
                event.is_delete = true;
                event
                    .enter(before.unwrap_or("null"))
                    .context(DELETE_NEEDS)?;
            }
            Some(_) if after.is_some() => {
                event.before = before.filter(|before| *before != "null");
                event.enter(after.unwrap_or("null")).context("\"after\"")?;
            }
            _ => {
                event.is_delete = matches!(row.get("__deleted"), Some("true" | "\"true\""))
                    || row.get("__op") == Some("\"d\"");
            }
        }
        Ok(Some(event))
    }

    fn enter(&mut self, json: &'a str) -> Result<()> {
        let envelope = std::mem::replace(&mut self.row, Object::parse(json.as_bytes())?);
        self.envelopes.insert(0, envelope);
        Ok(())
    }

    /// The delete that an update implies if it changes one of `key_columns`.
    pub fn displaced(&self, key_columns: [&str; 2]) -> Option<Self> {
        let before = Object::parse(self.before?.as_bytes()).ok()?;
        let has_changed = |column| {
            let old = before
                .at(column)
                .filter(|old| !["null", "\"\""].contains(old));
            old.is_some() && old != self.row.at(column)
        };
        key_columns.into_iter().any(has_changed).then(|| Self {
            row: before,
            envelopes: self.envelopes.clone(),
            is_delete: true,
            before: None,
        })
    }

    /// Gives the row a member for each of `columns` that is a path, or a member of an envelope.
    pub fn resolve<'c>(&mut self, columns: impl Iterator<Item = &'c str>) {
        for column in columns {
            let may_be_elsewhere = column.contains('.') || !self.envelopes.is_empty();
            if may_be_elsewhere && self.row.get(column).is_none() {
                let mut objects = std::iter::once(&self.row).chain(&self.envelopes);
                if let Some(value) = objects.find_map(|object| object.at(column)) {
                    self.row.push(column, value);
                }
            }
        }
    }
}

pub const DELETE_NEEDS: &str = "a delete needs its SKU, location and any version; \
     in PostgreSQL, set the table's REPLICA IDENTITY to FULL";

/// Whether a value is Debezium's placeholder for a large one that an update did not change: as
/// text, in Base64 for a binary column, or as the only entry of an array or a map.
pub fn is_unavailable(value: &str) -> bool {
    let value = value.trim_start_matches(['"', '[', '{', '\\', ' ']);
    let placeholders = [
        "__debezium_unavailable_value",
        "X19kZWJleml1bV91bmF2YWlsYWJsZV92YWx1ZQ==",
    ];
    placeholders.iter().any(|text| value.starts_with(text))
}
