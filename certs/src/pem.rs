//! Reads PEM files, and says what is in one that holds the wrong thing.

use std::path::Path;

use anyhow::{Error, Result, anyhow, bail};
use rustls::pki_types::CertificateRevocationListDer;
use rustls::pki_types::pem::PemObject;
use x509_parser::asn1_rs::{Any, FromDer};

use crate::files::Files;

/// Returns every object of one kind in the file, and at least one. `wanted` names that kind.
pub(crate) fn read<T: PemObject>(files: &mut Files, path: &Path, wanted: &str) -> Result<Vec<T>> {
    parse(&files.read(path)?, path, wanted)
}

pub(crate) fn parse<T: PemObject>(bytes: &[u8], path: &Path, wanted: &str) -> Result<Vec<T>> {
    let text = normalize(bytes);
    let file = path.display();
    if wanted == "private key" && text.contains("ENCRYPTED") {
        bail!(
            "the key in {file} is encrypted, and everyhop asks for no passphrase; \
             decrypt it with `openssl pkey -in {file} -out NEW.key`"
        );
    }
    let objects = objects::<T>(&text, path).collect::<Result<Vec<T>>>()?;
    // Beside others, these certificates would be left out silently.
    let is_skipped = |label: &&str| ["TRUSTED CERTIFICATE", "PKCS7", "CMS"].contains(label);
    match labels(&text)
        .find(is_skipped)
        .filter(|_| wanted == "certificate")
    {
        Some("TRUSTED CERTIFICATE") => bail!(
            "{file} holds a TRUSTED CERTIFICATE, which is OpenSSL's own format; \
             convert each with `openssl x509 -in {file} -out NEW.pem`"
        ),
        Some(_) => bail!(
            "{file} holds a PKCS #7 bundle; \
             convert it with `openssl pkcs7 -print_certs -in {file} -out NEW.pem`"
        ),
        None if objects.is_empty() => Err(holds_none(bytes, path, wanted)),
        None if wanted == "certificate" && bytes.windows(2).any(is_der) => bail!(
            "{file} holds binary data beside its PEM, as when DER has been appended; convert that \
             part with `openssl x509 -inform der -in CERT.der >> {file}`"
        ),
        None => Ok(objects),
    }
}

/// Each CRL of a file, or why it cannot be read. CAs publish them as DER, and `cat` may have
/// joined any number of those with PEM ones.
pub(crate) fn crls(bytes: &[u8], path: &Path) -> Vec<Result<Vec<u8>>> {
    let mut crls = Vec::new();
    let mut rest = bytes;
    while !rest.is_empty() {
        let text_length = rest.windows(2).position(is_der).unwrap_or(rest.len());
        let (text, binary) = rest.split_at(text_length);
        let text = normalize(text);
        let found = objects::<CertificateRevocationListDer>(&text, path);
        crls.extend(found.map(|crl| Ok(crl?.to_vec())));
        rest = Any::from_der(binary).map_or(&[], |(after, _)| after);
        if !binary.is_empty() {
            crls.push(Ok(binary[..binary.len() - rest.len()].to_vec()));
        }
    }
    if crls.is_empty() {
        crls.push(Err(holds_none(bytes, path, "CRL")));
    }
    crls
}

pub(crate) fn has_pem_crl(bytes: &[u8]) -> bool {
    labels(&normalize(bytes)).any(|label| label == "X509 CRL")
}

/// A SEQUENCE of 128 bytes or more opens so, and no UTF-8 text holds these two bytes.
fn is_der(bytes: &[u8]) -> bool {
    matches!(bytes, [0x30, 0x81..=0x84, ..])
}

fn normalize(bytes: &[u8]) -> String {
    // PEM is ASCII. This drops byte order marks, and reads the UTF-16 that PowerShell's `>` and
    // `>>` write, wherever in the file it starts.
    let ascii = bytes.iter().filter(|byte| (1..128).contains(*byte));
    let text: String = ascii.map(|byte| char::from(*byte)).collect();
    // Files that were joined with `cat` can hide a BEGIN line, which would drop its object silently.
    let text = text
        .replace("-----BEGIN ", "\n-----BEGIN ")
        .replace(" NEW CERTIFICATE REQUEST-", " CERTIFICATE REQUEST-");
    text.lines().map(str::trim).collect::<Vec<_>>().join("\n")
}

/// Each block is read by itself, so that a damaged one hides no other.
fn objects<T: PemObject>(text: &str, path: &Path) -> impl Iterator<Item = Result<T>> {
    text.split("\n-----BEGIN ").skip(1).filter_map(|block| {
        let object = T::pem_slice_iter(format!("-----BEGIN {block}").as_bytes()).next()?;
        // The reader's own error quotes the file, which may be a key.
        Some(object.map_err(|_| {
            anyhow!(
                "{} is not valid PEM: it is damaged or cut short, or has lost its line breaks",
                path.display()
            )
        }))
    })
}

fn labels(text: &str) -> impl Iterator<Item = &str> {
    let lines = text.lines();
    lines.filter_map(|line| Some(line.strip_prefix("-----BEGIN ")?.trim_end_matches('-')))
}

fn holds_none(bytes: &[u8], path: &Path, wanted: &str) -> Error {
    let file = path.display();
    let command = match wanted {
        "private key" => "pkey",
        "certificate request" => "req",
        _ => "x509",
    };
    match labels(&normalize(bytes)).next() {
        Some(found) => anyhow!("{file} holds a {found:?}, not a {wanted}; are two files swapped?"),
        None if bytes.is_empty() => anyhow!("{file} is empty; it should hold a {wanted} as PEM"),
        None if wanted == "CRL" => anyhow!("{file} holds no CRL, as PEM or DER; fetch it again"),
        None => anyhow!(
            "{file} holds no {wanted}: it is not PEM text, which starts with -----BEGIN; convert \
             DER with `openssl {command} -inform der -in {file} -out NEW.pem`, PKCS #7 with \
             `openssl pkcs7 -inform der -print_certs`, or PKCS #12 with `openssl pkcs12 -nodes`"
        ),
    }
}
