//! A report as JUnit XML: a suite for each hop, and a case for each rule. FAIL is a failure,
//! UNKNOWN an error, and a waived finding is skipped.

use std::collections::BTreeMap;
use std::io;

use certs::printable;
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

use crate::fact::{Fact, Outcome};
use crate::report::Report;
use crate::rule::Rule;

/// The facts of one rule, the worst first.
type Case<'a> = Vec<&'a Fact>;

impl Report {
    pub fn junit(&self) -> io::Result<Vec<u8>> {
        let of_hops = self
            .all_hops()
            .map(|hop| (hop.id.to_string(), cases(&hop.facts)));
        let mut suites = Vec::from_iter(
            [("capture".to_owned(), cases(&self.facts))]
                .into_iter()
                .chain(of_hops),
        );
        suites.retain(|(_, cases)| !cases.is_empty());
        let mut xml = Writer::new_with_indent(Vec::new(), b' ', 2);
        xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
        let name = printable(self.name.as_deref().unwrap_or("everyhop audit"));
        let totals = counts(suites.iter().flat_map(|(_, cases)| cases));
        xml.create_element("testsuites")
            .with_attribute(("name", &*name))
            .with_attributes(totals.iter().take(3).map(|(name, count)| (*name, &**count)))
            .write_inner_content(|xml| {
                suites
                    .iter()
                    .try_for_each(|(name, cases)| suite(xml, &printable(name), cases))
            })?;
        Ok([xml.into_inner(), b"\n".to_vec()].concat())
    }
}

fn cases(facts: &[Fact]) -> Vec<Case<'_>> {
    let mut by_rule: BTreeMap<Rule, Case> = BTreeMap::new();
    for fact in facts.iter().filter(|fact| fact.outcome != Outcome::Note) {
        by_rule.entry(fact.rule).or_default().push(fact);
    }
    by_rule
        .values_mut()
        .for_each(|case| case.sort_by_key(|fact| fact.outcome));
    by_rule.into_values().collect()
}

fn counts<'a>(cases: impl Iterator<Item = &'a Case<'a>> + Clone) -> [(&'static str, String); 4] {
    let count = |outcome| {
        cases
            .clone()
            .filter(|case| case[0].outcome == outcome)
            .count()
            .to_string()
    };
    [
        ("tests", cases.clone().count().to_string()),
        ("failures", count(Outcome::Fail)),
        ("errors", count(Outcome::Unknown)),
        ("skipped", count(Outcome::Waived)),
    ]
}

fn suite(xml: &mut Writer<Vec<u8>>, name: &str, cases: &[Case]) -> io::Result<()> {
    let counts = counts(cases.iter());
    xml.create_element("testsuite")
        .with_attribute(("name", name))
        .with_attributes(counts.iter().map(|(name, count)| (*name, &**count)))
        .write_inner_content(|xml| cases.iter().try_for_each(|facts| case(xml, name, facts)))?;
    Ok(())
}

fn case(xml: &mut Writer<Vec<u8>>, hop: &str, facts: &Case) -> io::Result<()> {
    let worst = facts[0];
    let rule = worst.rule.to_string();
    let element = xml
        .create_element("testcase")
        .with_attributes([("classname", hop), ("name", &*rule)]);
    let kind = match worst.outcome {
        Outcome::Fail => "failure",
        Outcome::Unknown => "error",
        Outcome::Waived => "skipped",
        Outcome::Pass | Outcome::Note => return element.write_empty().map(drop),
    };
    let findings = facts.iter().filter(|fact| fact.outcome <= Outcome::Waived);
    let details = findings.map(|fact| {
        format!(
            "{} ({})\nFix: {}\n",
            printable(&fact.full_text()),
            fact.source.as_str(),
            fact.fix.unwrap_or_default()
        )
    });
    let details: String = details.collect();
    element.write_inner_content(|xml| {
        let element = xml
            .create_element(kind)
            .with_attribute(("message", &*printable(&worst.full_text())));
        element
            .write_text_content(BytesText::new(&details))
            .map(drop)
    })?;
    Ok(())
}
