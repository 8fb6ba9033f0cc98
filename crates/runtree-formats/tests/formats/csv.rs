//! CSV files of items.

use crate::{assert_rejected, create_options, read_file, read_items, read_items_with};

const REGIONS: &str = r#"{"region":"North","units":"4"} {"region":"South","units":"6"}"#;
const ADDRESSES: &str = r#"{"address":"kim@example.test"} {"address":"lee@example.test"}"#;

#[test]
fn delimiters_quotes_and_line_ends_do_not_change_the_items() {
    let expected = r#"{"name":"Lee, Ann","code":"007"} {"name":"Bo","code":"1.5"}"#;
    for text in [
        "name,code\n\"Lee, Ann\",007\nBo,1.5\n",
        "\u{feff}\"name\",\"code\"\r\"Lee, Ann\",\"007\"\r\"Bo\",\"1.5\"",
        "name;code\r\nLee, Ann;007\r\n;\r\nBo;1.5",
        "sep=|\nname|code\nLee, Ann|007\nBo|1.5\n",
        "Customers\t\t\n\n name \tcode\t\nLee, Ann\t007\t\n\nBo\t1.5\t\n",
        " name, \"code\"\n \"Lee, Ann\" , 007\n   \nBo, 1.5\n",
        "| name | code |\n|------|------|\n| Lee, Ann | 007 |\n| Bo | 1.5 |\n",
        "```csv\nname,code\n\"Lee, Ann\",007\nBo,1.5\n```\n",
    ] {
        assert_eq!(read_items(text), expected, "{text}");
    }
}

#[test]
fn ordinary_rows_are_not_mistaken_for_anything_else() {
    for (text, expected_count) in [
        ("name,n\na,1\nb,2\nc,3\n", 3),
        ("name,n,note\na,1,x\nb,2,y\nc,3,\n", 3),
        ("name,city\nAda,Paris\n\nBo,Rome\n", 2),
        ("name,city\n\nAda,Paris\nBo,Rome\n", 2),
        ("name,email\nAda,ada@example.test\nBo,\n", 2),
        ("name,email\nAda,\nBo,\nCy,cy@example.test\n", 3),
        ("name,cents\nAda,n/a\nBo,450\nCy,free\nDee,1\n", 4),
        ("company,staff\nBP,4\nAll,9\nTotal Fitness,3\n", 3),
        ("id,rating\n1,Good\n2,Average\n", 2),
        ("\u{feff}name,n\na,1\n\u{feff}name,n\nb,2\n", 2),
        ("company,country\nBP,UK\nTotal,France\n", 2),
        ("col1,col2\nval1,val2\n", 1),
        ("name,address\nAda,\"12 Main St\nParis, France\"\nBo,\"a \"\"b\"\"\"\n", 2),
        ("size,name\n12\" pipe,\"Big\" Joe\n", 1),
        ("name\nAda\n\nBo\nCy\n", 3),
        ("guest\n\nAda\n\nBo\n\nCy\n", 3),
        ("prompt\nHello\nWrite a long poem about the sea\nBye\n", 3),
        ("name\nAda\n\"Lee, Ann\"\nBo; Cy\nDee\n", 4),
        ("id\n\n17\n18\n", 2),
        ("name,city\n", 0),
        ("", 0),
    ] {
        let items = read_items(text);
        assert!(!items.starts_with("error"), "{text}: {items}");
        assert_eq!(items.matches('{').count(), expected_count, "{text}: {items}");
    }
    assert_eq!(
        read_items("size,name\n12\" pipe,\"Big\" Joe\n"),
        r#"{"size":"12\" pipe","name":"\"Big\" Joe"}"#
    );
}

#[test]
fn an_unnamed_first_column_is_the_index() {
    assert_eq!(
        read_items(",name\n0,Ann\n1,Bo\n"),
        r#"{"index":"0","name":"Ann"} {"index":"1","name":"Bo"}"#
    );
    assert_eq!(read_items(",a,b\nx,y,z\n"), r#"{"index":"x","a":"y","b":"z"}"#);
    assert_eq!(read_items(",Sales\nregion,units\nNorth,4\nSouth,6\n"), REGIONS);
}

#[test]
fn generated_tables_are_read_back_unchanged() {
    let mut random = fastrand::Rng::with_seed(16);
    for _ in 0..500 {
        let delimiter = random.choice([",", ";", "\t", "|"]).unwrap();
        let line_end = random.choice(["\n", "\r\n", "\r"]).unwrap();
        let mut text = format!("a{delimiter}b{line_end}");
        let mut expected = Vec::new();
        for _ in 0..random.usize(1..6) {
            let cells = [(); 2].map(|()| {
                let characters = (0..random.usize(..8))
                    .map(|_| random.choice(['é', '"', ',', ';', '\n', '\r', ' ', '1']).unwrap());
                format!("x{}", characters.collect::<String>())
            });
            let quoted = cells.each_ref().map(|cell| format!("\"{}\"", cell.replace('"', "\"\"")));
            text += &(quoted.join(delimiter) + line_end);
            expected
                .push(serde_json::json!({"a": cells[0].trim(), "b": cells[1].trim()}).to_string());
        }
        let items = read_items_with(&text, |options| options.all_rows = true);
        assert_eq!(items, expected.join(" "), "{text:?}");
    }
}

#[test]
fn a_stray_quote_is_rejected_at_its_line() {
    for later_rows in [
        "3,standard\n4,express\n",
        "3,standard\n4,\"express\"\n",
        "3,standard\n4,pipe of 5\"\n",
        "",
    ] {
        for line_end in ["\n", "\r\n", "\r"] {
            let text = format!("order,note\n1,standard\n2,\"12 inch pipe\n{later_rows}")
                .replace('\n', line_end);
            assert_rejected(&read_items(text), &["line 3:", "quote"]);
        }
    }
}

#[test]
fn rows_above_the_header_are_skipped() {
    for title in [
        "Sales\n",
        "Sales,\n",
        "Sales\nFirst quarter\n\n",
        "# Exported: 2027-01-05\n# Source: ledger\n",
        "Account:,Main\nExported:,2027-01-05\n\n",
    ] {
        assert_eq!(
            read_items(format!("{title}region,units\nNorth,4\nSouth,6\n")),
            REGIONS,
            "{title}"
        );
    }
    for title in [
        "Newsletter recipients\n\n",
        "Recipients\nAs of last March\n\n\n",
        "Recipients, March 2027\n\n",
        "# List: news\n",
    ] {
        assert_eq!(
            read_items(format!("{title}address\nkim@example.test\nlee@example.test\n")),
            ADDRESSES,
            "{title}"
        );
    }
    assert_eq!(read_items("Guests\n\nName\nAda\n"), r#"{"Name":"Ada"}"#);
    assert_eq!(read_items("Report,Sales\n\na,b,c\nx,y,z\n"), r#"{"a":"x","b":"y","c":"z"}"#);
}

#[test]
fn an_ambiguous_header_is_rejected_until_header_row_is_set() {
    for (text, header_row, expected) in [
        ("Recipients\naddress\nkim@example.test\nlee@example.test\n", 2, ADDRESSES),
        ("Where,How many\nregion,units\nNorth,4\nSouth,6\n", 2, REGIONS),
        ("Report,Sales\nAuthor,Ann\n\nregion,units\nNorth,4\nSouth,6\n", 4, REGIONS),
        ("Party\n\nguest\nAda\nBo\n", 3, r#"{"guest":"Ada"} {"guest":"Bo"}"#),
        ("Invited to the party\nguest,city\nAda,Paris\n", 2, r#"{"guest":"Ada","city":"Paris"}"#),
        ("Staff list,January\n\nmember,team\nAnn,Red\n", 3, r#"{"member":"Ann","team":"Red"}"#),
        ("Guests to invite\nfull name\nAda\n", 2, r#"{"full name":"Ada"}"#),
        ("region,2027\nNorth,4\n", 1, r#"{"region":"North","2027":"4"}"#),
    ] {
        assert_rejected(&read_items(text), &[&format!("--header-row {header_row}")]);
        assert_eq!(
            read_items_with(text, |options| options.header_row = header_row.try_into().ok()),
            expected
        );
    }
    let beyond_end = read_items_with("a\nb\n", |options| options.header_row = 9.try_into().ok());
    assert_rejected(&beyond_end, &["--header-row 9 is an empty"]);
}

#[test]
fn a_list_with_no_header_is_rejected_until_columns_is_set() {
    for values in [
        ["kim@example.test", "lee@example.test"],
        ["17", "18"],
        ["INV-7", "INV-12"],
        ["AB123", "XY456"],
        ["https://example.test/a", "https://example.test/b"],
        ["a.pdf", "b.pdf"],
        ["/data/a", "/data/b"],
        ["2027-01-01", "2027-01-02"],
        ["+44 20 7946 0000", "+1 555 0100"],
        ["$12", "$7"],
        ["DE89370400440532013000", "GB29NWBK60161331926819"],
        ["cus_NffrFeUfNVHibq", "cus_Pq9xT4kLm2ZaYw"],
        ["example.com", "sample.org"],
        ["c6f5b5f0-5e0a-4c8e-9f55-0d2f6f1f7a11", "0a1b2c3d-5e0a-4c8e-9f55-0d2f6f1f7a12"],
    ] {
        let text = values.join("\n");
        let default_options = create_options(|_| ());
        assert_rejected(
            &read_file(&text, Some("csv"), &default_options).0,
            &["line 1:", "--columns"],
        );
        let items = read_items_with(&text, |options| options.columns = Some(vec!["v".into()]));
        assert_eq!(items, values.map(|value| format!(r#"{{"v":"{value}"}}"#)).join(" "));
    }
    assert_rejected(&read_items("Ada,active\nBo,closed\nCy,active\n"), &["line 1:", "--columns"]);
    let items = read_items_with("0,North,4\n1,South,6\n", |options| {
        options.columns = Some(["", "region", "units"].map(Into::into).into())
    });
    assert_eq!(items, REGIONS);
}

#[test]
fn certain_totals_notes_and_units_are_skipped_with_a_note() {
    for (above, below) in [
        ("", "Total,10\n"),
        ("", "\nGRAND TOTAL:,$10.00\n"),
        ("", "Summe,\"10,0\"\n"),
        ("", ",\n\"Note: figures are provisional.\",\n"),
        ("", "\n* estimated\nSource: the ledger\n"),
        ("", "Total,10\nSource: the ledger,\n"),
        ("", "region,units\n"),
        (",(thousands)\n", ""),
    ] {
        let text = format!("region,units\n{above}North,4\nSouth,6\n{below}");
        let (items, notes) = read_file(&text, None, &create_options(|_| ()));
        assert_eq!(items, REGIONS, "{text}");
        assert!(notes[0].starts_with("skipped line"), "{notes:?}");
        assert!(
            notes.last().unwrap().starts_with("2 rows with the columns `region`, `units`; "),
            "{notes:?}"
        );
    }
    let subtotals =
        read_items("region,units\na,1\nb,3\nSubtotal,4\nc,2\nd,5\nSubtotal,7\nTotal,11\n");
    assert_eq!(subtotals.matches('{').count(), 4, "{subtotals}");
}

#[test]
fn an_ambiguous_row_is_rejected_until_an_option_is_set() {
    for (line_number, row) in [
        (4, "Total,11"),
        (4, "Total,"),
        (4, "Total (all regions),10"),
        (4, ",10"),
        (4, "Average,5"),
        (4, "(2 rows)"),
        (4, "Figures are provisional until March,"),
        (4, "Note: provisional,"),
        (4, "Exported by:,Ann"),
        (2, "name,thousands"),
        (2, ",kg"),
        (3, "* estimated value,"),
    ] {
        let mut lines = vec!["region,units", "North,4", "South,6"];
        lines.insert(line_number - 1, row);
        let text = lines.join("\n");
        assert_rejected(
            &read_items(&text),
            &[&format!("line {line_number}:"), "--skip-rows", "--all-rows"],
        );
        for number in [line_number as i64, line_number as i64 - 5] {
            assert_eq!(
                read_items_with(&text, |options| options.skip_rows = vec![number]),
                REGIONS,
                "{row}"
            );
        }
        assert_eq!(
            read_items_with(&text, |options| options.all_rows = true).matches('{').count(),
            3
        );
    }
    for (text, line) in [
        ("region,units\na,1\nb,5\nc,2\nd,9\nAll regions,17\n", "line 6:"),
        ("region,units\na,1\nb,5\nNorth Total,6\nc,2\n", "line 4:"),
        ("region,units\na,1\nb,5\n\nSouth,\nc,2\n", "line 5:"),
        ("region,units\na,1\nb,5\n\ncity,people\nc,2\n", "line 5:"),
        ("address\nkim@example.test\nlee@example.test\n\nEnd of list\n", "line 5:"),
        ("name\nAda\nBo\nTotal: 2\n", "line 4:"),
        ("region,people\nTotal,300\nNorth,100\nSouth,200\n", "line 2:"),
        ("name,currency,amount\na,USD,33.33\nb,USD,66.66\nTotal,USD,100.00\n", "line 4:"),
        ("id,name,amount\n1,a,10\n2,b,25\n2,Total,35\n", "line 4:"),
        ("name,amount,rate\na,10,0.2\nb,25,0.4\n,35,0.3\n", "line 4:"),
        (" name \n------\n Ann\n Bob\n(2 rows)\n", "line 5:"),
        ("name,amount\na,10\nb,25\n\nGenerated on,2027-01-09\n", "line 5:"),
        ("department,budget\n,£'000\nHealth,120\nRoads,45\n", "line 2:"),
        ("id,rating\n,Response\n1001,Good\n1002,Bad\n", "line 2:"),
        ("region,units\na,4\nb,6\nAll regions,10\n", "line 4:"),
        ("region,units\na,4\nb,6\n(a) Estimated,\n", "line 4:"),
        ("name,city\nAda,Paris\nBo,Rome\n\nSource,Census\n", "line 5:"),
        ("name,city,team\nAda,Paris,x\nBo,Rome,y\nConfidential,,\n", "line 4:"),
        ("name,city,team\nAda,Paris,x\nBo,Rome,y\n\nPrepared by,Ann,\n", "line 5:"),
    ] {
        assert_rejected(&read_items(text), &[line, "--skip-rows"]);
    }
}

#[test]
fn a_row_that_does_not_fit_the_header_is_rejected() {
    for (text, expected) in [
        ("a,b\n1,2\n3,4,5\n6,7\n", "line 3: column C has a value"),
        ("a,b\n1,2\n3\n4,5\n", "line 3: it has 1 of the 2 fields"),
        ("a,a\n1,2\n", "`a` twice"),
        ("a,b;c\n1,2;3\n", "set --delimiter"),
        ("Name, Vorname;Betrag, EUR\nMeier, Anna;12,50\n", "set --delimiter"),
        ("Customer full name\nSmith, John\nDoe, Jane\n", "--header-row 1"),
    ] {
        assert_rejected(&read_items(text), &[expected]);
    }
    let with_delimiter = |name: &str| {
        read_items_with("a,b;c\nx,y;z\n", |options| options.delimiter = name.parse().ok())
    };
    assert_eq!(with_delimiter(";"), r#"{"a,b":"x,y","c":"z"}"#);
    assert_eq!(with_delimiter("none"), r#"{"a,b;c":"x,y;z"}"#);
}

#[test]
fn a_byte_order_mark_or_the_encoding_option_decodes_a_file() {
    let expected = r#"{"name":"Zoë"}"#;
    let encode_utf16 = |text: &str, to_bytes: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(to_bytes).collect::<Vec<_>>()
    };
    assert_eq!(read_items(encode_utf16("\u{feff}name\r\nZoë\r\n", u16::to_le_bytes)), expected);
    assert_eq!(read_items(encode_utf16("\u{feff}name\nZoë", u16::to_be_bytes)), expected);
    for (bytes, label, line) in [
        (b"name\nZo\xeb\n".to_vec(), "Windows-1252", "line 2:"),
        (b"name\nZo\x91\n".to_vec(), "macintosh", "line 2:"),
        (encode_utf16("name\nZoë", u16::to_le_bytes), "utf-16le", "line 1:"),
    ] {
        assert_rejected(&read_items(&bytes), &[line, "--encoding"]);
        assert_eq!(
            read_items_with(&bytes, |options| options.encoding = label.parse().ok()),
            expected
        );
    }
    let with_shift_jis = |bytes: &[u8]| {
        read_items_with(bytes, |options| options.encoding = "shift_jis".parse().ok())
    };
    assert_eq!(with_shift_jis(b"name\n\x95\x5c\n"), r#"{"name":"表"}"#);
    assert_rejected(&with_shift_jis(b"name\n\x95\n"), &["line 2:", "Shift_JIS"]);
    assert_eq!(with_shift_jis("\u{feff}name\nZoë".as_bytes()), expected);
}
