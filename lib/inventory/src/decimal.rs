//! Exact comparison and addition of decimal numbers in their shortest form, such as `-0.25`.

use std::cmp::Ordering;

pub fn compare(a: &str, b: &str) -> Ordering {
    match (a.strip_prefix('-'), b.strip_prefix('-')) {
        (None, None) => compare_magnitudes(a, b),
        (Some(a), Some(b)) => compare_magnitudes(b, a),
        (Some(_), None) => Ordering::Less,
        (None, Some(_)) => Ordering::Greater,
    }
}

/// The sum, which may have zeros at either end.
pub fn add(a: &str, b: &str) -> String {
    let mut terms = [a, b].map(|term| (term.starts_with('-'), term.trim_start_matches('-')));
    terms.sort_by(|a, b| compare_magnitudes(b.1, a.1));
    let [(is_negative, larger), (other_is_negative, smaller)] = terms;
    let sign = if is_negative == other_is_negative {
        1
    } else {
        -1
    };

    let whole_len = split(larger).0.len() + 1;
    let fraction_len = split(larger).1.len().max(split(smaller).1.len());
    let [mut digits, other] = [larger, smaller].map(|term| {
        let (whole, fraction) = split(term);
        format!("{whole:0>whole_len$}{fraction:0<fraction_len$}").into_bytes()
    });
    let mut carry = 0;
    for (digit, other) in digits.iter_mut().zip(other).rev() {
        let sum = (*digit - b'0') as i8 + sign * (other - b'0') as i8 + carry;
        *digit = b'0' + sum.rem_euclid(10) as u8;
        carry = sum.div_euclid(10);
    }
    digits.insert(whole_len, b'.');
    let sign = if is_negative { "-" } else { "" };
    format!("{sign}{}", String::from_utf8_lossy(&digits))
}

fn compare_magnitudes(a: &str, b: &str) -> Ordering {
    (split(a).0.len(), split(a)).cmp(&(split(b).0.len(), split(b)))
}

fn split(number: &str) -> (&str, &str) {
    number.split_once('.').unwrap_or((number, ""))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(seed::proptest(512))]

        #[test]
        fn thousandths_add_and_compare_as_integers_do(a in -200_000..200_000, b in -200_000..200_000) {
            let text = |thousandths: i32| (f64::from(thousandths) / 1000.0).to_string();
            prop_assert_eq!(compare(&text(a), &text(b)), a.cmp(&b));
            prop_assert_eq!(add(&text(a), &text(b)).parse::<f64>(), text(a + b).parse::<f64>());
        }
    }
}
