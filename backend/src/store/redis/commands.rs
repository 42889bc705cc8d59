//! The commands of the request path, written straight into a connection's write buffer.

use inventory::format::{KEY_PREFIX, View};

use crate::query::{Query, SkuIndex};

pub const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";
pub const CLIENT_CACHING: &[u8] = b"*3\r\n$6\r\nCLIENT\r\n$7\r\nCACHING\r\n$3\r\nYES\r\n";
pub const CLUSTER_SLOTS: &[u8] = b"*2\r\n$7\r\nCLUSTER\r\n$5\r\nSLOTS\r\n";
pub const HELLO: &[u8] = b"*2\r\n$5\r\nHELLO\r\n$1\r\n3\r\n";
pub const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";
/// Reads a key that no SKU has. Unlike `PING`, a proxy cannot answer it, and a failed snapshot does
/// not make Redis refuse it.
pub const PROBE: &[u8] = b"*3\r\n$5\r\nHMGET\r\n$11\r\n{sku:}:full\r\n$1\r\n-\r\n";
pub const ROLE: &[u8] = b"*1\r\n$4\r\nROLE\r\n";

/// `HVALS`, or `HMGET` when the query names locations.
pub fn read(out: &mut Vec<u8>, query: &Query, sku: SkuIndex) {
    if query.is_filtered() {
        header(out, b'*', 2 + query.locations().len());
        out.extend_from_slice(b"$5\r\nHMGET\r\n");
    } else {
        out.extend_from_slice(b"*2\r\n$5\r\nHVALS\r\n");
    }
    key(out, query.sku(sku), query.view());
    query.locations().for_each(|location| string(out, location));
}

pub fn read_all(out: &mut Vec<u8>, (sku, view): (&[u8], View)) {
    out.extend_from_slice(b"*2\r\n$7\r\nHGETALL\r\n");
    key(out, sku, view);
}

pub fn ttl(out: &mut Vec<u8>, (sku, view): (&[u8], View)) {
    out.extend_from_slice(b"*2\r\n$4\r\nPTTL\r\n");
    key(out, sku, view);
}

fn string(out: &mut Vec<u8>, bytes: &[u8]) {
    header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

fn key(out: &mut Vec<u8>, sku: &[u8], view: View) {
    let suffix = view.key_suffix();
    header(out, b'$', KEY_PREFIX.len() + sku.len() + suffix.len());
    out.extend_from_slice(KEY_PREFIX.as_bytes());
    out.extend_from_slice(sku);
    out.extend_from_slice(suffix.as_bytes());
    out.extend_from_slice(b"\r\n");
}

fn header(out: &mut Vec<u8>, kind: u8, length: usize) {
    out.push(kind);
    out.extend_from_slice(itoa::Buffer::new().format(length).as_bytes());
    out.extend_from_slice(b"\r\n");
}
