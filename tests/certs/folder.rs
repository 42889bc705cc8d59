//! A certificate folder that commands run inside, with openssl as the judge.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use harness::{Folder, Output, Run, command, everyhop};
use serde_json::{Value, json};

/// Each identity that `init` makes, and the CA that verifies it.
pub const STANDARD: [(&str, &str); 6] = [
    ("proxy", "ca"),
    ("backend", "ca"),
    ("redis", "ca"),
    ("client", "client-ca"),
    ("proxy-client", "proxy-client-ca"),
    ("redis-client", "redis-client-ca"),
];

pub struct Certs(pub Folder);

impl Certs {
    pub fn empty() -> Self {
        Self(Folder::new())
    }

    pub fn init(flags: &str) -> Self {
        let certs = Self::empty();
        certs.run(&format!("init . {flags}")).success();
        certs
    }

    /// `everyhop certs LINE`.
    pub fn run(&self, line: &str) -> Output {
        everyhop(&format!("certs {line}"))
            .current_dir(self.0.root())
            .run()
    }

    pub fn openssl(&self, line: &str) -> Output {
        command(&format!("openssl {line}"))
            .current_dir(self.0.root())
            .run()
    }

    /// Verifies `NAME.pem` strictly, against `CA.pem` and `CA.crl`.
    pub fn verify(&self, name: &str, ca: &str, flags: &str) -> Output {
        self.openssl(&format!(
            "verify -x509_strict -crl_check -no-CApath -no-CAstore \
             -CAfile {ca}.pem -CRLfile {ca}.crl {flags} {name}.pem"
        ))
    }

    pub fn verify_all(&self) {
        for (name, ca) in STANDARD {
            self.verify(name, ca, "").success();
        }
    }

    pub fn describe(&self, name: &str) -> String {
        self.openssl(&format!("x509 -noout -text -in {name}.pem"))
            .success()
    }

    pub fn read(&self, file: &str) -> String {
        fs::read_to_string(self.0.path(file)).expect(file)
    }

    /// Keeps a copy of `NAME.pem` as `COPY.pem`.
    pub fn keep(&self, name: &str, copy: &str) {
        self.0
            .write(&format!("{copy}.pem"), self.read(&format!("{name}.pem")));
    }

    pub fn copy(&self) -> Self {
        let copy = Self::empty();
        let line = format!("cp -a {} {}", self.0.path("."), copy.0.path("."));
        command(&line).run().success();
        copy
    }

    pub fn file_names(&self) -> Vec<String> {
        let paths = self.snapshot().into_keys();
        let root = self.0.path("");
        paths
            .map(|path| path.display().to_string().replace(&root, ""))
            .collect()
    }

    /// What does not vary between two runs of the same commands.
    pub fn state(&self) -> Value {
        let ledger: Value =
            serde_json::from_str(&self.read("authority/ledger.json")).expect("JSON");
        let leaves = ledger["leaves"].as_array().expect("leaves").iter();
        let leaves = leaves.map(|l| json!([l["name"], l["generation"], l["revoked"].is_null()]));
        let cas = self.read("ca.pem").matches("BEGIN").count();
        json!([ledger["rotation"], cas, leaves.collect::<Value>()])
    }

    pub fn snapshot(&self) -> BTreeMap<PathBuf, Vec<u8>> {
        let files = |dir: &Path| fs::read_dir(dir).into_iter().flatten().flatten();
        let all = files(self.0.root()).chain(files(&self.0.root().join("authority")));
        all.filter_map(|file| Some((file.path(), fs::read(file.path()).ok()?)))
            .collect()
    }
}

#[track_caller]
pub fn assert_says(text: &str, part: &str) {
    assert!(text.contains(part), "no {part:?} in: {text}");
}
