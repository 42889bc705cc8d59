//! Sends rows from the thread that splits a file to one that renders them. Redis is idle until
//! the whole file is checked, so the check gets a second core. Without this thread, loading a
//! million JSON records takes 19% longer on two cores.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use anyhow::{Result, anyhow};

use super::cell::{Cell, CellKind, Position};
use super::layout::Layout;
use super::quantity::DecimalMark;
use super::render::Renderer;
use super::row::{Row, RowSink};

const BATCH_BYTES: usize = 64 << 10;
const BATCHES_IN_FLIGHT: usize = 32;

pub struct RowSender {
    batch: RowBatch,
    sender: SyncSender<RowBatch>,
}

/// Copies of consecutive rows.
#[derive(Default)]
struct RowBatch {
    text: String,
    /// Where each cell ends in `text`.
    cells: Vec<(CellKind, usize)>,
    /// With the index of each row's layout, and its number of cells.
    rows: Vec<(Position, Option<DecimalMark>, usize, usize)>,
    layouts: Vec<Arc<Layout>>,
}

/// Renders the rows that `split` finds. If both fail, the error that is first in the file wins.
pub fn run<T>(
    renderer: &mut Renderer,
    split: impl FnOnce(&mut RowSender) -> Result<T>,
) -> Result<T> {
    let (sender, batches) = sync_channel::<RowBatch>(BATCHES_IN_FLIGHT);
    std::thread::scope(|scope| {
        let rendering = scope.spawn(|| {
            batches
                .into_iter()
                .try_for_each(|batch| batch.render(renderer))
        });
        let batch = RowBatch::default();
        let mut rows = RowSender { batch, sender };
        let split = split(&mut rows);
        let sent = rows.send();
        drop(rows);
        let rendered = rendering.join();
        rendered
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            .and(sent)
            .and(split)
    })
}

impl RowSink for RowSender {
    fn row(&mut self, row: Row) -> Result<()> {
        let batch = &mut self.batch;
        for cell in row.cells {
            batch.text.push_str(cell.raw());
            batch.cells.push((cell.kind(), batch.text.len()));
        }
        if !(batch.layouts.last()).is_some_and(|last| Arc::ptr_eq(last, row.layout)) {
            batch.layouts.push(row.layout.clone());
        }
        let layout = batch.layouts.len() - 1;
        batch
            .rows
            .push((row.position, row.default_mark, layout, row.cells.len()));
        if batch.text.len() + batch.cells.len() >= BATCH_BYTES {
            self.send()?;
        }
        Ok(())
    }
}

impl RowSender {
    fn send(&mut self) -> Result<()> {
        let batch = std::mem::take(&mut self.batch);
        self.batch.text.reserve(batch.text.len());
        self.batch.cells.reserve(batch.cells.len());
        self.batch.rows.reserve(batch.rows.len());
        self.sender
            .send(batch)
            .map_err(|_| anyhow!("an earlier row was refused"))
    }
}

impl RowBatch {
    fn render(self, renderer: &mut Renderer) -> Result<()> {
        let mut start = 0;
        let mut all = (self.cells.iter())
            .map(|&(kind, end)| kind(&self.text[std::mem::replace(&mut start, end)..end]));
        let mut cells: Vec<Cell> = Vec::new();
        self.rows
            .iter()
            .try_for_each(|&(position, default_mark, layout, len)| {
                cells.clear();
                cells.extend(all.by_ref().take(len));
                renderer.row(Row {
                    position,
                    default_mark,
                    layout: &self.layouts[layout],
                    cells: &cells,
                })
            })
    }
}
