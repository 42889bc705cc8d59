//! A generated catalogue, and what the API must say about it.

use std::fmt::Write;

use serde_json::{Value, json};

pub struct Catalogue {
    pub skus: Vec<String>,
    /// In the `full` view.
    pub records: Vec<Value>,
}

impl Catalogue {
    /// `records` rows over `skus` SKUs. As in real exports, a SKU's rows are not adjacent.
    pub fn generate(skus: usize, records: usize) -> Self {
        let mut random = fastrand::Rng::with_seed(seed::get());
        let skus: Vec<String> = (0..skus).map(|n| format!("SECRET-{n:06}")).collect();
        let record = |n: usize| {
            json!({
                "sku": skus[n % skus.len()],
                "location": format!("store-{}", n / skus.len()),
                "quantity": random.u32(..300),
                "price": format!("{}.90", random.u32(..100)),
            })
        };
        let mut records: Vec<Value> = (0..records).map(record).collect();
        random.shuffle(&mut records);
        Self { skus, records }
    }

    pub fn csv(&self) -> String {
        let mut csv = "sku,location,quantity,price\n".to_owned();
        for record in &self.records {
            let cells = ["sku", "location", "quantity", "price"].map(|c| record[c].to_string());
            writeln!(csv, "{}", cells.join(",")).unwrap();
        }
        csv
    }

    /// Checks that `answer` holds every record, once.
    #[track_caller]
    pub fn assert_is_all_of(&self, answer: &Value) {
        let sorted = |records: &[Value]| {
            let mut lines: Vec<String> = records.iter().map(Value::to_string).collect();
            lines.sort();
            lines
        };
        let (answer, expected) = (sorted(answer.as_array().unwrap()), sorted(&self.records));
        assert_eq!(answer.len(), expected.len());
        for (record, expected) in answer.iter().zip(&expected) {
            assert_eq!(record, expected);
        }
    }
}
