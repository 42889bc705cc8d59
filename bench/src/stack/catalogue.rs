//! The inventory that the stack serves, and the requests for it.

use std::collections::BTreeSet;
use std::fmt::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use crate::load::{Body, Request, Template};
use crate::workload::AnswerSize;

/// Every certificate has this name.
pub const SERVER_NAME: &str = "localhost";
const SKUS: usize = 2000;
const LOCATIONS: [&str; 8] = [
    "AMS-1", "CHI-1", "DAL-1", "FRA-1", "LAX-1", "LON-1", "NYC-1", "SEA-1",
];
/// Different requests of each size.
const REQUESTS_PER_SIZE: usize = 32;

#[derive(Clone)]
pub struct Catalogue {
    pub file: PathBuf,
    /// Flags for `ingest` and `backend` that say how to read the file.
    pub file_flags: Vec<String>,
    /// Some or all of the SKUs in the file, and at least one.
    pub skus: Vec<String>,
}

/// A request, and the SKUs that it names.
pub struct SkuRequest<'a> {
    pub request: Request,
    skus: BTreeSet<&'a str>,
}

impl Catalogue {
    /// The same records in every run.
    pub(super) fn generate(folder: &Path) -> Result<Self> {
        let mut random = fastrand::Rng::with_seed(1);
        let skus: Vec<String> = (1..=SKUS)
            .map(|number| format!("SKU-{number:05}"))
            .collect();
        let mut text = String::from("sku,location,quantity,price\n");
        for sku in &skus {
            let cents = random.u32(199..20_000);
            for location in LOCATIONS {
                writeln!(
                    text,
                    "{sku},{location},{},{}.{:02}",
                    random.u32(0..500),
                    cents / 100,
                    cents % 100
                )?;
            }
        }
        let file = folder.join("inventory.csv");
        std::fs::write(&file, text).with_context(|| format!("cannot write {}", file.display()))?;
        Ok(Self {
            file,
            file_flags: vec!["--keep=price".into()],
            skus,
        })
    }

    pub(super) fn sku_requests(&self, answer: AnswerSize) -> Result<Vec<SkuRequest<'_>>> {
        let mut random = fastrand::Rng::with_seed(1);
        let sku_request = |_| {
            SkuRequest::new(
                random.choose_multiple(self.skus.iter().map(String::as_str), answer.skus()),
            )
        };
        (0..REQUESTS_PER_SIZE).map(sku_request).collect()
    }
}

impl<'a> SkuRequest<'a> {
    pub fn new(skus: Vec<&'a str>) -> Result<Self> {
        let uri = uri(&path(&skus))?;
        Ok(Self {
            request: Request::new(&uri, &Template::default())?,
            skus: skus.into_iter().collect(),
        })
    }

    /// Parses the answer that all later ones must match, and checks its SKUs.
    pub fn verify(&self, body: &Body) -> Result<()> {
        #[derive(Deserialize)]
        struct Record {
            sku: String,
        }
        let records: Vec<Record> = serde_json::from_slice(body.bytes())
            .context("did not answer with an array of records")?;
        let answered: BTreeSet<&str> = records.iter().map(|record| record.sku.as_str()).collect();
        ensure!(
            answered == self.skus,
            "answered with {} SKUs, which are not the {} asked for",
            answered.len(),
            self.skus.len()
        );
        Ok(self.request.check(body)?)
    }
}

/// The path and query that ask for `skus`.
pub fn path(skus: &[&str]) -> String {
    let encode =
        |sku: &&str| url::form_urlencoded::byte_serialize(sku.as_bytes()).collect::<String>();
    let encoded: Vec<String> = skus.iter().map(encode).collect();
    if skus.iter().any(|sku| sku.contains(',')) {
        format!("/v1/inventory?sku={}", encoded.join("&sku="))
    } else {
        format!("/v1/inventory?skus={}", encoded.join(","))
    }
}

pub fn uri(path: &str) -> Result<http::Uri> {
    format!("https://{SERVER_NAME}{path}")
        .parse()
        .context("the SKUs do not fit in a URL")
}
