//! Mistakes that stop `scale` with their cause, before any command runs.

use harness::{Folder, Port, Run, everyhop};

use crate::scaler::{QueryApi, Scaler};

#[track_caller]
pub fn assert_refused(line: &str, cause: &str) {
    let output = Scaler::start(&Folder::new(), line).0.finish().exits_with(2);
    assert!(output.stderr.contains(cause), "{line}\n{}", output.stderr);
    assert_eq!(output.stdout, "");
}

#[test]
fn flags_that_cannot_work_are_refused() {
    let port = Port::reserve();
    let folder = Folder::new();
    let other = folder.write("other.json", "[]");
    let newer = folder.write("newer.json", r#"{"format":2,"copies":3}"#);
    let source = format!("--prometheus http://{} --query load", port.addr());
    for (flags, cause) in [
        ("--setpoint 1 --min 5 --max 4", "--min 5 is above --max 4"),
        ("--setpoint 1 --max 1", "--min 2 is above --max 1"),
        ("--setpoint 0 --max 4", "--setpoint is 0"),
        ("--setpoint NaN --max 4", "--setpoint is NaN"),
        (
            "--setpoint 1 --max 4 --schedule 2030-01-01T00:00Z/1h=5",
            "5 copies, which is above --max 4",
        ),
        (
            &format!("--setpoint 1 --max 4 --state {other}"),
            "not a state file",
        ),
        (&format!("--setpoint 1 --max 4 --state {newer}"), "format 2"),
        (
            &format!("--setpoint 1 --max 4 --state {other}/state"),
            "cannot write the state file",
        ),
    ] {
        assert_refused(&format!("{source} {flags} -- echo {{n}}"), cause);
    }
    for (command, cause) in [
        ("echo 3", "contains {n}"),
        ("'echo {n}'", "no shell"),
        ("no-such-program {n}", "not an executable file"),
    ] {
        assert_refused(
            &format!("{source} --setpoint 1 --max 4 -- {command}"),
            cause,
        );
    }
}

#[test]
fn several_series_are_refused_with_their_labels_and_the_fix() {
    let api = QueryApi::plain();
    api.series(&["100", "200", "300"]);
    for cause in ["3 series", "b0", "sum("] {
        assert_refused(&format!("{} -- echo {{n}}", api.flags()), cause);
    }
}

#[test]
fn an_address_that_would_expose_the_query_is_refused() {
    let port = Port::reserve();
    let addr = port.addr();
    // 0.0.0.0 is not loopback, and still reaches nothing but this machine.
    let unspecified = format!("http://0.0.0.0:{}", addr.port());
    for (url, cause) in [
        (unspecified, "--allow-plaintext-telemetry"),
        (format!("https://user:secret@{addr}"), "no user or password"),
        (format!("http://{addr} --ca ca.pem"), "use https://"),
        (addr.to_string(), "not an http:// or https:// URL"),
    ] {
        let rest = "--query load --setpoint 1 --max 4 -- echo {n}";
        assert_refused(&format!("--prometheus {url} {rest}"), cause);
    }
}

#[test]
fn the_help_shows_the_placeholder() {
    assert!(everyhop("scale --help").run().success().contains(" {n}"));
}
