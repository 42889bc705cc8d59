//! The messages of the protocols that start in the clear and then switch to TLS. Probes, the
//! impostor and captures share them.

pub mod mysql;
pub mod postgres;
pub mod smtp;
