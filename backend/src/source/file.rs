//! Loads the `--inventory` file, unless it looks half-written.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use certs::{CertLoader, Stamp};
use inventory::{Catalogue, FileArgs, Inventory};

use super::writers::Writers;

/// The file's records, and what they were read from.
pub struct InventoryFile {
    pub catalogue: Arc<Catalogue>,
    path: PathBuf,
    stamp: Stamp,
    columns: FileArgs,
    writers: Arc<Writers>,
}

/// Returns the file to serve, and the writers of a newer one that is not finished.
pub fn load(
    path: &Path,
    columns: &FileArgs,
    allow_shrink: bool,
    certs: &mut CertLoader,
    running: Option<Arc<InventoryFile>>,
) -> Result<(Arc<InventoryFile>, Option<Arc<Writers>>)> {
    ensure!(
        path != "-",
        "--inventory needs a file, which a reload can read again"
    );
    let stamp = certs.files.watch(path);
    let previous = running.as_ref().filter(|file| file.path == path);
    if let Some(file) = previous.filter(|file| file.stamp == stamp && file.columns == *columns) {
        return Ok((file.clone(), None));
    }
    let writers = previous.map_or_else(|| Writers::of(path).into(), |file| file.writers.clone());
    let name = path.display();

    // A pipe ends only when its writers have closed it.
    let is_pipe = !path.is_file();
    let inventory = (is_pipe || !writers.any()).then(|| inventory::read(path, columns));
    let Some(inventory) = inventory.filter(|_| is_pipe || certs.files.watch(path) == stamp) else {
        let fault = format!("{name} is open for writing, and is not served until it is closed");
        let Some(running) = running else {
            bail!("{fault}; start again then, or write another file and rename it");
        };
        certs.faults.insert(fault);
        return Ok((running, Some(writers)));
    };
    let Inventory { catalogue, skipped } = inventory?;

    let records = catalogue.records();
    if let Some(file) = previous.filter(|file| 2 * records < file.catalogue.records())
        && !allow_shrink
    {
        certs.faults.insert(format!(
            "{name} went from {} records to {records}, so it may be cut short and is not served; \
             if it is whole, restart, send SIGUSR2 or set --allow-shrink",
            file.catalogue.records()
        ));
        return Ok((file.clone(), None));
    }
    tracing::info!(
        skus = catalogue.skus().len(),
        records,
        rows_without_sku = skipped.blank_sku,
        rows_without_quantity = skipped.blank_quantity,
        repeated_rows = skipped.repeated,
        "serving the embedded store"
    );
    let file = InventoryFile {
        catalogue: catalogue.into(),
        path: path.to_owned(),
        stamp,
        columns: columns.clone(),
        writers,
    };
    Ok((file.into(), None))
}
