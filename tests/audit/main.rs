//! `everyhop audit`, against secure stacks, planted faults and other scanners.

mod balancer;
mod captures;
mod databases;
mod endpoints;
mod findings;
mod flows;
mod hostile;
#[path = "../deploy/hosts.rs"]
mod hosts;
mod impostor;
mod network;
mod policy;
mod reports;
mod scanner;
mod stack;
mod traffic;
