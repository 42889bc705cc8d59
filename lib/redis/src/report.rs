//! Asks one node what it is.

use std::collections::HashMap;

use redis::aio::MultiplexedConnection;
use redis::{RedisResult, Value, cmd};

use crate::address::Address;
use crate::error::ErrorKind;
use crate::topology::{node_address, node_addresses, parse};

pub enum Report {
    /// The reply to `CLUSTER SLOTS`.
    Cluster(Value),
    /// A standalone primary, and the replicas that it lists.
    Primary(Vec<Address>),
    /// A standalone replica, and its primary unless the ACL hides that.
    Replica(Option<Address>),
}

impl Report {
    /// `HELLO` needs no permission. A server or proxy that refuses to give its role counts as a primary.
    pub async fn read(node: &mut MultiplexedConnection, address: &Address) -> RedisResult<Self> {
        let hello = query_if_allowed(node, cmd("HELLO").arg(2), address).await?;
        let fields: HashMap<String, Value> = hello.as_ref().and_then(parse).unwrap_or_default();
        let field = |name| fields.get(name).and_then(parse::<String>);
        let mut slots = cmd("CLUSTER");
        slots.arg("SLOTS");
        if field("mode").as_deref() == Some("cluster") {
            return slots.query_async(node).await.map(Self::Cluster);
        }
        if hello.is_none()
            && let Some(slots) = query_if_allowed(node, &slots, address).await?
        {
            return Ok(Self::Cluster(slots));
        }
        let role = query_if_allowed(node, &cmd("ROLE"), address).await?;
        let role = role.as_ref().and_then(Value::as_sequence);
        let (name, rest) = match role.unwrap_or_default() {
            [name, rest @ ..] => (parse(name), rest),
            [] => (field("role"), &[][..]),
        };
        if matches!(name.as_deref(), Some("slave" | "replica")) {
            let primary = node_address(&Value::Array(rest.to_vec()), address);
            return Ok(Self::Replica(primary));
        }
        let replicas = rest.get(1).and_then(Value::as_sequence).unwrap_or_default();
        Ok(Self::Primary(node_addresses(replicas, address)))
    }
}

/// `None` if the node lacks or denies the command. `BUSY` and the like say nothing of that, and fail.
async fn query_if_allowed(
    node: &mut MultiplexedConnection,
    command: &redis::Cmd,
    address: &Address,
) -> RedisResult<Option<Value>> {
    let reply = node.send_packed_command(command).await?;
    let Value::ServerError(error) = reply else {
        return Ok(Some(reply));
    };
    let text = format!("{} {}", error.code(), error.details().unwrap_or_default());
    match ErrorKind::of(&text, address) {
        ErrorKind::Unavailable | ErrorKind::Unauthenticated => Err(error.into()),
        _ => Ok(None),
    }
}
