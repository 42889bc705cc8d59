//! The one way to change Redis: a script that runs a list of commands, unless it comes too late or
//! what they were planned on has changed.

use std::sync::LazyLock;
use std::time::Duration;

use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use everyhop_redis::Address;
use redis::{Cmd, Pipeline, Value};

use super::error::StoreError;

/// Each command is one argument, packed as MessagePack strings, because ElastiCache Serverless
/// takes no request of more than 3,999 arguments.
const SCRIPT: &str = "\
if tonumber(redis.call('TIME')[1]) >= tonumber(ARGV[1]) then
  return redis.error_reply('LATE the write arrived after its deadline')
end
local checks = tonumber(ARGV[2])
for i = 1, checks do
  if (redis.call('HGET', KEYS[i], ARGV[3]) or '') ~= ARGV[4 + i] then return 0 end
end
for i = 5 + checks, #ARGV do
  local reply = redis.pcall(cmsgpack.unpack(ARGV[i]))
  if type(reply) == 'table' and reply.err then return reply end
end
if ARGV[4] ~= '0' and redis.call('PTTL', KEYS[1]) < tonumber(ARGV[4]) then
  redis.call('PEXPIRE', KEYS[1], ARGV[4])
end
return 1";

static SCRIPT_SHA: LazyLock<String> =
    LazyLock::new(|| hex::encode(digest(&SHA1_FOR_LEGACY_USE_ONLY, SCRIPT.as_bytes())));

/// Well within the 8,000 values that Lua can pass to a function.
const MAX_FIELDS: usize = 1_000;

/// Commands on keys of one slot.
pub struct Commit<'a> {
    /// The field whose value must be unchanged in each of the first keys.
    field: &'a str,
    expected: Vec<&'a [u8]>,
    keys: Vec<Vec<u8>>,
    packed: Vec<u8>,
    /// Where each command ends in `packed`.
    ends: Vec<usize>,
    /// The least time for which the first key must then live, or zero for a key that never expires.
    pub ttl: Duration,
}

impl<'a> Commit<'a> {
    /// It applies only while `field` of `key` has this value. An empty one means none.
    pub fn expecting(key: Vec<u8>, field: &'a str, value: &'a [u8]) -> Self {
        Self {
            field,
            expected: vec![value],
            keys: vec![key],
            packed: Vec::with_capacity(2048),
            ends: Vec::new(),
            ttl: Duration::ZERO,
        }
    }

    /// The same condition on one more key. Call it before any command is added.
    pub fn also_expect(&mut self, key: Vec<u8>, value: &'a [u8]) {
        self.keys.push(key);
        self.expected.push(value);
    }

    pub fn set<V: AsRef<[u8]>>(
        &mut self,
        key: &[u8],
        pairs: impl IntoIterator<Item = (&'a [u8], V)>,
    ) {
        self.add("HSET", key, pairs, |packed, (field, value)| {
            pack(packed, field);
            pack(packed, value.as_ref());
        });
    }

    pub fn remove(&mut self, key: &[u8], fields: impl IntoIterator<Item = &'a [u8]>) {
        self.add("HDEL", key, fields, pack);
    }

    fn add<T>(
        &mut self,
        command: &str,
        key: &[u8],
        items: impl IntoIterator<Item = T>,
        pack_item: impl Fn(&mut Vec<u8>, T),
    ) {
        let mut items = items.into_iter().peekable();
        if items.peek().is_some() && !self.keys.iter().any(|known| known == key) {
            self.keys.push(key.to_vec());
        }
        while items.peek().is_some() {
            pack(&mut self.packed, command.as_bytes());
            pack(&mut self.packed, key);
            for item in items.by_ref().take(MAX_FIELDS) {
                pack_item(&mut self.packed, item);
            }
            self.ends.push(self.packed.len());
        }
    }

    /// `deadline` is in seconds on the node's clock. The first commit of a pipeline carries the
    /// script, so that the others can name it by its hash.
    pub fn append_to(&self, pipeline: &mut Pipeline, deadline: u64) {
        let mut call = Cmd::with_capacity(16, self.packed.len() + 256);
        match pipeline.is_empty() {
            true => call.arg("EVAL").arg(SCRIPT),
            false => call.arg("EVALSHA").arg(&*SCRIPT_SHA),
        };
        call.arg(self.keys.len()).arg(&self.keys);
        call.arg(deadline).arg(self.expected.len()).arg(self.field);
        call.arg(self.ttl.as_millis() as u64).arg(&self.expected);
        let mut start = 0;
        for &end in &self.ends {
            call.arg(&self.packed[std::mem::replace(&mut start, end)..end]);
        }
        pipeline.add_command(call);
    }

    pub fn check_reply(reply: &Value, node: &Address) -> Result<(), StoreError> {
        StoreError::check(std::slice::from_ref(reply), node)?;
        match reply {
            Value::Int(1) => Ok(()),
            _ => Err(StoreError::Conflict),
        }
    }
}

/// Appends a MessagePack `str 8` or `str 32`.
fn pack(packed: &mut Vec<u8>, text: &[u8]) {
    match u8::try_from(text.len()) {
        Ok(len) => packed.extend([0xD9, len]),
        Err(_) => {
            packed.push(0xDB);
            packed.extend((text.len() as u32).to_be_bytes());
        }
    }
    packed.extend_from_slice(text);
}
