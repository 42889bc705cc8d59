//! docs/openapi.json, held against the server: its examples, limits, statuses and schemas.

use harness::{Folder, Run, everyhop};
use serde_json::Value;

use crate::fault_proxy::{Fault, FaultProxy};
use crate::fixture::{Backend, key, numbers, stocked};
use crate::http1::Response;

struct Spec(Value);

impl Spec {
    fn load() -> Self {
        Self(serde_json::from_str(include_str!("../../docs/openapi.json")).unwrap())
    }

    fn follow<'a>(&'a self, value: &'a Value) -> &'a Value {
        value["$ref"]
            .as_str()
            .map_or(value, |pointer| self.0.pointer(&pointer[1..]).unwrap())
    }

    /// Each path, method and operation.
    fn operations(&self) -> impl Iterator<Item = (&str, &str, &Value)> {
        self.0["paths"]
            .as_object()
            .unwrap()
            .iter()
            .flat_map(|(path, methods)| {
                methods
                    .as_object()
                    .unwrap()
                    .iter()
                    .map(move |(method, operation)| (path.as_str(), method.as_str(), operation))
            })
    }

    #[track_caller]
    fn check(&self, path: &str, method: &str, status: u16, response: &Response) {
        assert_eq!(
            response.status, status,
            "{method} {path}: {}",
            response.body
        );
        let described =
            self.follow(&self.0["paths"][path][method]["responses"][status.to_string()]);
        let schema = &described["content"][response.header("content-type").unwrap()]["schema"];
        assert!(
            schema.is_object(),
            "{method} {path} does not describe {response:?}"
        );
        assert!(
            self.fits(schema, &serde_json::from_str(&response.body).unwrap()),
            "{method} {path}: {}",
            response.body
        );
        for name in described["headers"]
            .as_object()
            .into_iter()
            .flat_map(|headers| headers.keys())
        {
            assert!(
                response.header(&name.to_lowercase()).is_some(),
                "{method} {path} lacks {name}"
            );
        }
    }

    /// The part of JSON Schema that the file uses for responses.
    fn fits(&self, schema: &Value, value: &Value) -> bool {
        let schema = self.follow(schema);
        if let Some(choices) = schema["anyOf"].as_array() {
            return choices.iter().any(|choice| self.fits(choice, value));
        }
        match (schema["type"].as_str().unwrap(), value) {
            ("array", Value::Array(items)) => {
                items.iter().all(|item| self.fits(&schema["items"], item))
            }
            ("object", Value::Object(fields)) => {
                let properties = schema["properties"].as_object().unwrap();
                schema["required"]
                    .as_array()
                    .unwrap()
                    .iter()
                    .all(|name| fields.contains_key(name.as_str().unwrap()))
                    && fields.iter().all(|(name, field)| {
                        properties
                            .get(name)
                            .map_or(schema["additionalProperties"] == true, |schema| {
                                self.fits(schema, field)
                            })
                    })
            }
            ("string", Value::String(_))
            | ("boolean", Value::Bool(_))
            | ("number", Value::Number(_)) => true,
            ("integer", Value::Number(number)) => number.is_i64(),
            _ => false,
        }
    }
}

/// Sends `form` as the operation takes it.
fn call(backend: &Backend, path: &str, method: &str, sku: &str, form: &str) -> Response {
    match (method, path.contains("{sku}")) {
        ("post", _) => backend.connect().post(&format!("sku={sku}&{form}")),
        (_, true) => backend.get(&format!("{}?{form}", path.replace("{sku}", sku))),
        (_, false) => backend.get(&format!("{path}?sku={sku}&{form}")),
    }
}

#[test]
fn every_operation_answers_as_described_within_its_stated_limits() {
    let spec = Spec::load();
    let folder = Folder::new();
    let redis = stocked();
    let file = folder.write(
        "inventory.csv",
        "sku,location,quantity,price\n00123,NYC-1,7,19.90\n",
    );
    everyhop(&format!("ingest {file} --keep price {}", redis.flags()))
        .run()
        .success();
    let backend = Backend::start(&redis.flags());
    for (path, method, operation) in spec.operations() {
        let check = |status, form: &str| {
            spec.check(
                path,
                method,
                status,
                &call(&backend, path, method, "00123", form),
            )
        };
        check(200, "");
        let parameters = operation["parameters"]
            .as_array()
            .into_iter()
            .flatten()
            .map(|parameter| spec.follow(parameter));
        let in_query = parameters.filter(|parameter| parameter["in"] == "query");
        let form = &operation["requestBody"]["content"]["application/x-www-form-urlencoded"]["schema"]
            ["properties"];
        let in_form = form
            .as_object()
            .into_iter()
            .flatten()
            .map(|(name, schema)| (name.as_str(), schema));
        for (name, schema) in in_query
            .map(|parameter| (parameter["name"].as_str().unwrap(), &parameter["schema"]))
            .chain(in_form)
        {
            let schema = spec.follow(schema);
            if let Some(choices) = schema["enum"].as_array() {
                choices
                    .iter()
                    .for_each(|choice| check(200, &format!("{name}={}", choice.as_str().unwrap())));
                check(400, &format!("{name}=other"));
                continue;
            }
            let known = if name.starts_with("sku") {
                ""
            } else {
                "location=NYC-1&"
            };
            let longest =
                "x".repeat(spec.follow(&schema["items"])["maxLength"].as_u64().unwrap() as usize);
            check(200, &format!("{known}{name}={longest}"));
            check(400, &format!("{known}{name}={longest}x"));
            if name.ends_with('s') {
                // One more is always named beside the list.
                let most = schema["maxItems"].as_u64().unwrap() as usize;
                check(200, &format!("{known}{name}={}", numbers(most - 1)));
                check(400, &format!("{known}{name}={}", numbers(most)));
            }
        }
    }
    spec.check(
        "/v1/inventory/{sku}",
        "get",
        404,
        &backend.get("/v1/inventory/missing"),
    );
    spec.check(
        "/v1/inventory",
        "get",
        414,
        &backend.get(&format!("/v1/inventory?_={}", "x".repeat(62_000))),
    );
    spec.check(
        "/v1/inventory",
        "post",
        415,
        &backend
            .connect()
            .request("POST", "/v1/inventory", "content-type: text/csv\r\n", "A"),
    );
}

#[test]
fn every_failure_of_the_store_is_described() {
    let spec = Spec::load();
    let mut redis = stocked();
    redis.query::<()>(&["SET", &key("bad"), "text"]);
    let proxy = FaultProxy::before(redis.addr());
    let backend = Backend::start(&format!(
        "{} --redis-timeout 500ms --cache-size 0",
        proxy.flags()
    ));
    let check_all = |status, sku| {
        for (path, method, _) in spec
            .operations()
            .filter(|(path, ..)| path.starts_with("/v1"))
        {
            let call = || {
                Some(call(&backend, path, method, sku, ""))
                    .filter(|response| response.status == status)
            };
            spec.check(
                path,
                method,
                status,
                &harness::wait_for("the failure", call),
            );
        }
    };
    check_all(502, "bad");
    proxy.inject("quantity", Fault::Hold);
    check_all(504, "A");
    proxy.release();
    redis.stop();
    check_all(503, "A");
    let unready = Backend::unready(&redis.flags());
    for path in ["/readyz", "/readyz/store"] {
        spec.check(path, "get", 503, &unready.get(path));
    }
}
