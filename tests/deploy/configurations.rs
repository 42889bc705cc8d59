//! `--check` on each configuration that no other test runs, and the promises that tie it to its
//! platform's settings.

use std::fs;

use harness::{Folder, Pki, Run, everyhop};
use serde_json::Value;

use crate::{items, source, strings, yaml};

#[test]
fn the_example_files_work_with_what_certs_init_makes() {
    let folder = Folder::new();
    let init = format!("certs init {}", folder.path("certs"));
    everyhop(&init).run().success();
    for role in ["proxy", "backend"] {
        let name = format!("{role}.toml");
        let text = fs::read_to_string(source(&format!("deploy/config/{name}"))).unwrap();
        for text in [text.replace("# client-", "client-"), text] {
            let check = format!("{role} --check --config {}", folder.write(&name, text));
            everyhop(&check).run().success();
        }
    }
}

#[test]
fn the_kubernetes_servers_pass_the_check_and_have_time_to_drain() {
    let certificates = yaml("deploy/kubernetes/certificates.yaml");
    for role in ["proxy", "backend"] {
        let deployment = &yaml(&format!("deploy/kubernetes/{role}.yaml"))[0];
        let pod = &deployment["spec"]["template"]["spec"];
        let container = &pod["containers"][0];
        let args = strings(&container["args"]);
        check(
            &args,
            items(&container["volumeMounts"]).map(|m| &m["mountPath"]),
        );
        let drain = seconds(&args, "--drain-delay") + seconds(&args, "--drain-timeout");
        assert!(Some(drain) < pod["terminationGracePeriodSeconds"].as_u64());
        let control = container["env"][0]["value"].as_str().unwrap();
        let is_writable_folder = |mount: &Value| {
            mount["mountPath"] == control.rsplit_once('/').unwrap().0 && mount["readOnly"].is_null()
        };
        assert!(items(&container["volumeMounts"]).any(is_writable_folder));
        let secrets = items(&pod["volumes"]).flat_map(|volume| volume.get("secret"));
        for secret in secrets.map(|secret| &secret["secretName"]) {
            let makes_it = |document: &Value| document["spec"]["secretName"] == *secret;
            assert!(certificates.iter().any(makes_it), "{secret}");
        }
    }
}

#[test]
fn the_kubernetes_proxys_limits_fit_its_memory_by_the_documented_rule() {
    let deployment = &yaml("deploy/kubernetes/proxy.yaml")[0];
    let container = &deployment["spec"]["template"]["spec"]["containers"][0];
    let args = strings(&container["args"]);
    let value = |flag: &str| {
        let text = args
            .iter()
            .find_map(|arg| arg.strip_prefix(flag))
            .expect(flag);
        service::units::size(text).unwrap()
    };
    let each = value("--receive-buffer=") + value("--target-receive-buffer=") + (64 << 10);
    let needed = value("--buffer-size=") / 4 * 5 + value("--max-connections=") * each + (64 << 20);
    let limit = container["resources"]["limits"]["memory"].as_str().unwrap();
    assert!(needed <= service::units::size(limit).unwrap());
}

#[test]
fn the_ecs_backend_passes_the_check_and_the_balancer_lets_it_drain() {
    let resources = &yaml("deploy/aws/ecs-nlb.yaml")[0]["Resources"];
    let container = &resources["Task"]["Properties"]["ContainerDefinitions"][1];
    let mut args = strings(&container["Command"]);
    args.push("--redis=rediss://everyhop@localhost");
    check(
        &args,
        items(&container["MountPoints"]).map(|m| &m["ContainerPath"]),
    );
    let stop_timeout = container["StopTimeout"].as_u64();
    assert!(Some(seconds(&args, "--drain-timeout")) < stop_timeout);

    let attribute = |key: &str| {
        let mut all = items(&resources["Targets"]["Properties"]["TargetGroupAttributes"]);
        all.find(|attribute| attribute["Key"] == key)?["Value"].as_str()
    };
    for state in ["deregistration_delay", "target_health_state.unhealthy"] {
        let resets = attribute(&format!("{state}.connection_termination.enabled"));
        assert_eq!(resets, Some("false"), "{state}");
    }
    let patience = attribute("target_health_state.unhealthy.draining_interval_seconds");
    assert!(patience.unwrap().parse().ok() > stop_timeout);
}

/// Runs `--check`, with a stand-in for each file that lies directly in one of the mounts.
fn check<'a>(args: &[&str], mounts: impl Iterator<Item = &'a Value>) {
    let mounts: Vec<_> = mounts.filter_map(Value::as_str).collect();
    let pki = Pki::new();
    let (identity, password) = (pki.issue("leaf"), pki.folder.write("password", "secret"));
    let mut command = everyhop("");
    for arg in args {
        let Some((flag, path)) = arg.split_once('=').filter(|_| arg.contains("=/run/")) else {
            command.arg(arg);
            continue;
        };
        let (folder, name) = path.rsplit_once('/').expect("a path");
        assert!(mounts.contains(&folder), "nothing is mounted for {arg}");
        command.arg(flag).arg(match name {
            "ca.crt" => &pki.ca,
            "tls.crt" | "backend.crt" => &identity.cert,
            "tls.key" | "backend.key" => &identity.key,
            "redis-password" => &password,
            _ => panic!("no secret holds {path}"),
        });
    }
    command.arg("--check").run().success();
}

fn seconds(args: &[&str], flag: &str) -> u64 {
    let value = args.iter().find_map(|arg| arg.strip_prefix(flag));
    let value = value.expect(flag).trim_matches(['=', 's']);
    value.parse().expect("seconds")
}
