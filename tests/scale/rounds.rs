//! What a round does with each kind of reading, and with each outcome of the command.

use std::fs;

use harness::{Folder, Pki, Signal, wait_until};

use crate::scaler::{QueryApi, Scaler};

fn setup(load: &str) -> (QueryApi, Folder) {
    let api = QueryApi::plain();
    api.series(&[load]);
    (api, Folder::new())
}

#[test]
fn the_command_gets_the_count_through_no_shell() {
    let (api, home) = setup("520");
    let command = r"printf '[%s]\n' {n} replicas={n} '$HOME; *'";
    let mut scaler = Scaler::start(&home, &format!("{} -- {command}", api.flags()));

    let round = scaler.wait_for("up", 4);
    assert_eq!(round["level"], "INFO");
    assert_eq!(round["load"], 520.0);
    assert_eq!(round["wanted"], 4);
    scaler.wait_for("hold", 4);
    assert_eq!(
        scaler.0.terminate().success(),
        "[4]\n[replicas=4]\n[$HOME; *]\n"
    );
}

#[test]
fn copies_stay_within_the_bounds() {
    let (api, home) = setup("1e9");
    let line = format!("{} --min 3 --down-after 100ms -- echo {{n}}", api.flags());
    let mut scaler = Scaler::start(&home, &line);
    scaler.wait_for("up", 8);
    api.series(&["0"]);
    scaler.wait_for("wait", 8);
    scaler.wait_for("down", 3);
    assert_eq!(scaler.0.terminate().success(), "8\n3\n");
}

#[test]
fn a_restart_goes_up_at_once_but_not_down() {
    let (api, home) = setup("900");
    let line = format!("{} --down-after 1h -- echo {{n}}", api.flags());
    Scaler::start(&home, &line).wait_for("up", 6);

    api.series(&["520"]);
    let mut scaler = Scaler::start(&home, &line);
    scaler.wait_for_run(5, |round| round["action"] == "wait" && round["copies"] == 6);
    api.series(&["1000"]);
    scaler.wait_for("up", 7);
    assert_eq!(scaler.0.terminate().success(), "7\n");
}

#[test]
fn a_first_start_leaves_running_copies_alone() {
    for (load, flags) in [("10", ""), ("520", ""), ("520", "--running 6")] {
        let (api, home) = setup(load);
        let line = format!(
            "{} {flags} --down-after 1h -- echo {{n}}",
            api.flags_without_count()
        );
        let mut scaler = Scaler::start(&home, &line);
        scaler.wait_for_run(3, |round| round["action"] == "wait");
        assert_eq!(scaler.0.terminate().success(), "");
    }
}

#[test]
fn an_unusable_reading_changes_nothing() {
    let (api, home) = setup("900");
    let line = format!("{} --down-after 0s -- echo {{n}}", api.flags());
    let mut scaler = Scaler::start(&home, &line);
    scaler.wait_for("up", 6);

    let holds_because = |reason: &str| {
        let rounds = scaler.wait_for_run(2, |round| {
            let logged = round["no_reading"].as_str();
            logged.is_some_and(|logged| logged.contains(reason))
        });
        assert_eq!(rounds[1]["action"], "hold");
        assert_eq!(rounds[1]["level"], "WARN");
    };
    for (series, reason) in [
        (&[][..], "no series"),
        (&["NaN"], "NaN"),
        (&["+Inf"], "Inf"),
        (&["1", "2"], "2 series"),
    ] {
        api.series(series);
        holds_because(reason);
    }
    api.answer(503, "Service Unavailable");
    holds_because("503");
    api.answer(200, "<html>Sign in</html>");
    holds_because("not a Prometheus");
    assert_eq!(scaler.0.terminate().success(), "6\n");
}

#[test]
fn an_answer_that_may_be_partial_adds_copies_and_removes_none() {
    let (api, home) = setup("10");
    let line = format!("{} --down-after 0s -- echo {{n}}", api.flags());
    let answer = |member: &str, load: i32| {
        let data = format!(r#""data":{{"resultType":"scalar","result":[1,"{load}"]}}"#);
        api.answer(200, &format!(r#"{{"status":"success",{member},{data}}}"#));
    };
    let warning = r#""warnings":["store-b is down"]"#;
    answer(warning, 900);
    let mut scaler = Scaler::start(&home, &line);
    scaler.wait_for("up", 6);
    for (member, load, doubt) in [
        (warning, 10, "store-b is down"),
        (r#""isPartial":true"#, 10, "the answer is partial"),
        (r#""warnings":[]"#, -1, "the load is negative"),
    ] {
        answer(member, load);
        let rounds = scaler.wait_for_run(3, |round| {
            round["doubt"] == doubt && round["load"] == f64::from(load)
        });
        assert_eq!(rounds[2]["action"], "hold");
        assert_eq!(rounds[2]["level"], "WARN");
    }
    answer(
        r#""warnings":["PromQL info: metric might not be a counter"]"#,
        10,
    );
    scaler.wait_for("down", 2);
    assert_eq!(scaler.0.terminate().success(), "6\n2\n");
}

#[test]
fn a_command_that_times_out_takes_its_children_with_it() {
    let (api, home) = setup("520");
    let command = "sh -c 'sleep {n}m & echo child $!; wait'";
    let line = format!("{} --command-timeout 1s -- {command}", api.flags());
    let mut scaler = Scaler::start(&home, &line);
    let line = scaler.0.wait_for_line("child ");
    let stat = format!("/proc/{}/stat", line.trim_start_matches("child ").trim());
    wait_until("the child to end", || {
        fs::read_to_string(&stat)
            .ok()
            .is_none_or(|stat| stat.contains(") Z "))
    });
    scaler.0.terminate().success();
}

#[test]
fn a_failed_command_is_retried_until_it_works() {
    let (api, home) = setup("520");
    let script = format!("cat {}", home.path("{n}"));
    let mut scaler = Scaler::start(&home, &format!("{} -- {script}", api.flags()));

    let round = scaler.wait_for("retry", 4);
    assert_eq!(round["level"], "ERROR");
    assert_eq!(round["error"], "cat failed with exit status: 1");
    home.write("4", "done\n");
    scaler.wait_for("hold", 4);
    assert_eq!(scaler.0.terminate().success().matches("done").count(), 1);
}

#[test]
fn a_command_that_hangs_is_killed_and_retried() {
    let (api, home) = setup("520");
    let line = format!("{} --command-timeout 50ms -- sleep {{n}}h", api.flags());
    let mut scaler = Scaler::start(&home, &line);
    let round = scaler.wait_for("retry", 4);
    scaler.0.terminate().success();
    assert!(round["error"].to_string().contains("killed after 50ms"));
}

#[test]
fn sigterm_lets_the_command_finish() {
    let (api, home) = setup("520");
    let go = home.path("go");
    let script = format!("echo began; until [ -e {go} ]; do sleep 0.05; done; echo set {{n}}");
    let mut scaler = Scaler::start(&home, &format!("{} -- sh -c '{script}'", api.flags()));
    scaler.0.wait_for_line("began");
    scaler.0.signal(Signal::TERM);
    home.write("go", "");
    assert_eq!(scaler.0.finish().success(), "began\nset 4\n");
    assert_eq!(scaler.rounds()[0]["action"], "up");
}

#[test]
fn a_dry_run_only_logs() {
    let (api, home) = setup("520");
    let line = format!("{} --dry-run -- echo {{n}}", api.flags());
    let mut scaler = Scaler::start(&home, &line);
    assert_eq!(scaler.wait_for("up", 4)["dry_run"], true);
    scaler.wait_for("hold", 4);
    assert_eq!(scaler.0.terminate().success(), "");
    assert_eq!(fs::read_dir(home.root()).unwrap().count(), 0);
}

#[test]
fn an_open_window_of_the_schedule_raises_the_minimum() {
    let (api, home) = setup("10");
    let open = "--schedule 2020-01-01T00:00Z/500years=5";
    let past = "--schedule 2020-01-01T00:00Z/1h=8";
    let line = format!("{} {open} {past} -- echo {{n}}", api.flags());
    let round = Scaler::start(&home, &line).wait_for("up", 5);
    assert_eq!(round["scheduled"], 5);
}

#[test]
fn the_query_is_encoded_and_the_path_prefix_kept() {
    let (api, home) = setup("520");
    let query = r#"'sum(load{job=~"a+&b"})'"#;
    let url = &api.url;
    let line = format!("--prometheus {url}/prom/ --query {query} --setpoint 150 --max 4");
    Scaler::start(&home, &format!("{line} -- echo {{n}}")).wait_for("up", 4);
    let expected = "GET /prom/api/v1/query?query=sum%28load%7Bjob%3D%7E%22a%2B%26b%22%7D%29 ";
    let request = api.last_request();
    assert!(request.starts_with(expected), "{request}");
}

#[test]
fn prometheus_is_verified_over_tls() {
    let pki = Pki::new();
    let untrusted = Pki::new();
    let home = Folder::new();
    let api = QueryApi::tls(&pki.issue("prometheus"));
    api.series(&["520"]);
    let line = |ca| format!("{} --ca {ca} -- echo {{n}}", api.flags());

    let round = Scaler::start(&home, &line(&untrusted.ca)).wait_for("hold", 2);
    assert!(round["no_reading"].to_string().contains("--ca"));
    Scaler::start(&home, &line(&pki.ca)).wait_for("up", 4);
}
