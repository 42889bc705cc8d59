//! Carries rows from the thread that splits a file to one that renders them. Redis is idle until
//! the whole file is checked, so the check is worth a second core.

use std::sync::Arc;
use std::sync::mpsc::{SyncSender, sync_channel};

use anyhow::{Result, anyhow};

use super::cell::{Cell, Kind, Place};
use super::layout::Layout;
use super::quantity::Mark;
use super::render::{Renderer, Row, Sink};

const PARCEL_BYTES: usize = 64 << 10;
const PARCELS_IN_FLIGHT: usize = 32;

pub struct Relay {
    parcel: Parcel,
    sender: SyncSender<Parcel>,
}

/// Copies of consecutive rows.
#[derive(Default)]
struct Parcel {
    text: String,
    /// Where each cell ends in `text`.
    cells: Vec<(Kind, usize)>,
    /// With the index of each row's layout, and its number of cells.
    rows: Vec<(Place, Mark, usize, usize)>,
    layouts: Vec<Arc<Layout>>,
}

/// Renders the rows that `split` finds. If both fail, the fault that is first in the file wins.
pub fn relay(renderer: &mut Renderer, split: impl FnOnce(&mut Relay) -> Result<()>) -> Result<()> {
    let (sender, parcels) = sync_channel::<Parcel>(PARCELS_IN_FLIGHT);
    std::thread::scope(|scope| {
        let rendering = scope.spawn(|| parcels.into_iter().try_for_each(|p| p.render(renderer)));
        let parcel = Parcel::default();
        let mut relay = Relay { parcel, sender };
        let split = split(&mut relay).and(relay.send());
        drop(relay);
        let rendered = rendering.join();
        rendered
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
            .and(split)
    })
}

impl Sink for Relay {
    fn row(&mut self, row: Row) -> Result<()> {
        let parcel = &mut self.parcel;
        for cell in row.cells {
            parcel.text.push_str(cell.raw());
            parcel.cells.push((cell.kind(), parcel.text.len()));
        }
        if !(parcel.layouts.last()).is_some_and(|last| Arc::ptr_eq(last, row.layout)) {
            parcel.layouts.push(row.layout.clone());
        }
        let layout = parcel.layouts.len() - 1;
        parcel
            .rows
            .push((row.place, row.customary, layout, row.cells.len()));
        if parcel.text.len() + parcel.cells.len() >= PARCEL_BYTES {
            self.send()?;
        }
        Ok(())
    }
}

impl Relay {
    fn send(&mut self) -> Result<()> {
        let parcel = std::mem::take(&mut self.parcel);
        self.parcel.text.reserve(parcel.text.len());
        self.parcel.cells.reserve(parcel.cells.len());
        self.parcel.rows.reserve(parcel.rows.len());
        self.sender
            .send(parcel)
            .map_err(|_| anyhow!("an earlier row was refused"))
    }
}

impl Parcel {
    fn render(self, renderer: &mut Renderer) -> Result<()> {
        let mut start = 0;
        let mut all = (self.cells.iter())
            .map(|&(kind, end)| kind(&self.text[std::mem::replace(&mut start, end)..end]));
        let mut cells: Vec<Cell> = Vec::new();
        self.rows
            .iter()
            .try_for_each(|&(place, customary, layout, len)| {
                cells.clear();
                cells.extend(all.by_ref().take(len));
                renderer.row(Row {
                    place,
                    customary,
                    layout: &self.layouts[layout],
                    cells: &cells,
                })
            })
    }
}
