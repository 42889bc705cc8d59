//! `everyhop backend`, end to end, against real Redis servers.

#![allow(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod access;
mod api;
mod cache;
mod cluster;
mod compression;
mod connecting;
mod debug_log;
mod failover;
mod failures;
mod fault_proxy;
mod fixture;
mod freshness;
mod http1;
mod http2;
mod lifecycle;
mod memory;
mod mixed_faults;
mod openapi;
mod overload;
mod refill;
mod reload;
mod replicas;
mod wide_skus;
