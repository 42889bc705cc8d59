//! A server's admin endpoint, and the `/hops` report that it gives.

use std::str::FromStr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use certs::{Identity, Trust};
use service::hops;
use url::Url;

use crate::endpoint::Address;

const MAX_HOPS: usize = 4096;

/// A URL, or `HOST:PORT` for plain HTTP.
#[derive(Clone, Debug)]
pub struct Admin {
    url: Url,
    pub(crate) address: Address,
}

impl Admin {
    /// Tries no identity and then each in order, since the endpoint may require a certificate.
    pub(crate) async fn report(
        &self,
        cas: &Trust,
        identities: &[Identity],
        timeout: Duration,
    ) -> Result<hops::Report> {
        let tls = |identity| Some((cas, identity));
        let get = |identity| service::fetch::get(&self.url, tls(identity), timeout);
        let mut response = get(None).await;
        for identity in identities {
            if response.is_err() && self.url.scheme() == "https" {
                response = get(Some(identity)).await;
            }
        }
        let response = response?;
        let status = response.status();
        ensure!(
            status.is_success(),
            "/hops answered {status}; is this the address of --admin?"
        );
        let report: hops::Report = serde_json::from_slice(response.body())
            .context("/hops is not everyhop's report; give other servers as endpoints")?;
        ensure!(
            report.format == hops::FORMAT,
            "/hops has format {}, and this release reads format {}",
            report.format,
            hops::FORMAT
        );
        ensure!(
            (1..=MAX_HOPS).contains(&report.hops.len()),
            "/hops names {} hops, and an audit takes 1 to {MAX_HOPS}",
            report.hops.len()
        );
        Ok(report)
    }

    /// Whether its report could have been changed on the way.
    pub(crate) fn is_remote_plaintext(&self) -> bool {
        self.url.scheme() == "http" && !self.address.is_loopback()
    }
}

impl FromStr for Admin {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut url = match text.contains("://") {
            true => Url::parse(text)?,
            false => Url::parse(&format!("http://{}", text.trim()))?,
        };
        ensure!(
            matches!(url.scheme(), "http" | "https"),
            "expected http:// or https://"
        );
        let base = url.path().trim_end_matches('/').trim_end_matches("/hops");
        url.set_path(&format!("{base}/hops"));
        Ok(Self {
            address: Address::of(&url, None)?,
            url,
        })
    }
}
