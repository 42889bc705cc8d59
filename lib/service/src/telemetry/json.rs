//! Writes each log event as one line of JSON.
//!
//! tracing-subscriber's own JSON format costs about a tenth of a whole passthrough connection.

use std::fmt::Debug;
use std::io::Write;
use std::time::SystemTime;

use serde::Serialize;
use tracing::field::{Field, Visit};
use tracing::{Event, Subscriber};
use tracing_subscriber::Layer;
use tracing_subscriber::layer::Context;

/// With the function that gives its writer.
pub(super) struct JsonLines<W>(pub(super) fn() -> W);

struct Line(Vec<u8>);

impl<S: Subscriber, W: Write + 'static> Layer<S> for JsonLines<W> {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let mut line = Line(Vec::with_capacity(1024));
        let now = humantime::format_rfc3339_micros(SystemTime::now());
        let _ = write!(line.0, r#"{{"timestamp":"{now}""#);
        line.add("level", event.metadata().level().as_str());
        event.record(&mut line);
        line.0.extend_from_slice(b"}\n");
        let _ = self.0().write(&line.0);
    }
}

impl Line {
    /// Names come from the source code, and need no escaping.
    fn add(&mut self, name: &str, value: impl Serialize) {
        for part in [",\"", name, "\":"] {
            self.0.extend_from_slice(part.as_bytes());
        }
        // Neither a vector nor any of these types can fail.
        let _ = serde_json::to_writer(&mut self.0, &value);
    }
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.add(field.name(), format_args!("{value:?}"));
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field.name(), value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field.name(), value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field.name(), value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field.name(), value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field.name(), value);
    }
}
