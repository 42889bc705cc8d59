//! The commands of the request path, written straight into a connection's output.

use inventory::format::KEY_PREFIX;

use crate::query::{Query, SkuIndex};

pub const ASKING: &[u8] = b"*1\r\n$6\r\nASKING\r\n";
pub const CLIENT_INFO: &[u8] = b"*2\r\n$6\r\nCLIENT\r\n$4\r\nINFO\r\n";
pub const CLUSTER_SLOTS: &[u8] = b"*2\r\n$7\r\nCLUSTER\r\n$5\r\nSLOTS\r\n";
pub const HELLO: &[u8] = b"*2\r\n$5\r\nHELLO\r\n$1\r\n3\r\n";
pub const PING: &[u8] = b"*1\r\n$4\r\nPING\r\n";
pub const ROLE: &[u8] = b"*1\r\n$4\r\nROLE\r\n";

/// `HVALS`, or `HMGET` when the query names locations.
pub fn read(out: &mut Vec<u8>, query: &Query, sku: SkuIndex) {
    if query.is_filtered() {
        return read_at(out, query, sku, query.locations());
    }
    out.extend_from_slice(b"*2\r\n$5\r\nHVALS\r\n");
    key(out, query, sku);
}

pub fn read_at<'a>(
    out: &mut Vec<u8>,
    query: &Query,
    sku: SkuIndex,
    locations: impl ExactSizeIterator<Item = &'a [u8]>,
) {
    header(out, b'*', 2 + locations.len());
    out.extend_from_slice(b"$5\r\nHMGET\r\n");
    key(out, query, sku);
    locations.for_each(|location| string(out, location));
}

/// Three commands: turn tracking on for one read, read the whole hash, ask for its TTL. The TTL
/// comes last because a change to it is announced only once the key is tracked.
pub fn fill(out: &mut Vec<u8>, query: &Query, sku: SkuIndex) {
    out.extend_from_slice(
        b"*3\r\n$6\r\nCLIENT\r\n$7\r\nCACHING\r\n$3\r\nYES\r\n*2\r\n$7\r\nHGETALL\r\n",
    );
    key(out, query, sku);
    ttl(out, query, sku);
}

/// Three commands: drop the last watch, watch the key, and learn whether it is there to stay.
pub fn watch(out: &mut Vec<u8>, query: &Query, sku: SkuIndex) {
    out.extend_from_slice(b"*1\r\n$7\r\nUNWATCH\r\n*2\r\n$5\r\nWATCH\r\n");
    key(out, query, sku);
    ttl(out, query, sku);
}

pub fn field_ttls<'a>(
    out: &mut Vec<u8>,
    query: &Query,
    sku: SkuIndex,
    locations: impl ExactSizeIterator<Item = &'a [u8]>,
) {
    header(out, b'*', 4 + locations.len());
    out.extend_from_slice(b"$5\r\nHPTTL\r\n");
    key(out, query, sku);
    out.extend_from_slice(b"$6\r\nFIELDS\r\n");
    string(out, itoa::Buffer::new().format(locations.len()).as_bytes());
    locations.for_each(|location| string(out, location));
}

fn ttl(out: &mut Vec<u8>, query: &Query, sku: SkuIndex) {
    out.extend_from_slice(b"*2\r\n$4\r\nPTTL\r\n");
    key(out, query, sku);
}

fn string(out: &mut Vec<u8>, bytes: &[u8]) {
    header(out, b'$', bytes.len());
    out.extend_from_slice(bytes);
    out.extend_from_slice(b"\r\n");
}

fn key(out: &mut Vec<u8>, query: &Query, sku: SkuIndex) {
    let (sku, suffix) = (query.sku(sku), query.view().key_suffix());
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
