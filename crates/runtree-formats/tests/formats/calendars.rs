//! CSV files and workbooks of non-working days.

use std::io::{Cursor, Read};

use runtree_formats::{
    TableOptions,
    calendar::{Calendar, CalendarOptions, DateOrder, build_template},
};
use rust_xlsxwriter::{Format, Workbook, Worksheet};
use zip::ZipArchive;

use crate::builders::{build_ods, build_xlsx_from_xml, build_zip, get_first_sheet};

/// The dates in `build_workbook` and in most CSV samples.
const SAMPLE_DATES: &str = "2027-01-02 2027-12-25";

/// Returns the space-separated dates, or the error message.
fn read_dates_with(file: impl AsRef<[u8]>, options: &CalendarOptions) -> String {
    match Calendar::read(file.as_ref(), options) {
        Ok(calendar) => {
            Vec::from_iter(calendar.list_dates().iter().map(ToString::to_string)).join(" ")
        }
        Err(error) => error.to_string(),
    }
}

pub fn read_dates(file: impl AsRef<[u8]>) -> String {
    read_dates_with(file, &CalendarOptions::default())
}

fn write_number(sheet: &mut Worksheet, row: u32, column: u16, value: f64, format: &str) {
    sheet
        .write_number_with_format(row, column, value, &Format::new().set_num_format(format))
        .unwrap();
}

/// Builds a sheet with a title, a header, row numbers, names, a blank row, and dates in B4 and B6.
fn build_workbook(change: impl FnOnce(&mut Workbook)) -> Vec<u8> {
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet();
    sheet.write(0, 0, "Holidays 2027").unwrap().write_row(2, 0, ["No.", "Date", "Name"]).unwrap();
    for (row, serial, name) in [(3, 46_389.5, "Bridge day"), (5, 46_746.0, "Christmas")] {
        sheet.write(row, 0, row).unwrap().write(row, 2, name).unwrap();
        write_number(sheet, row, 1, serial, "dd/mm/yyyy");
    }
    change(&mut workbook);
    workbook.save_to_buffer().unwrap()
}

#[test]
fn csv_layout_variants_give_the_same_dates() {
    for file in [
        "2027-01-02\n2027-12-25",
        "\u{feff}Date\r\n2027-12-25\r\n\r\n2027-01-02\r\n2027-01-02\r\n",
        "Holidays for 2027\n\nNo;Datum;Name\n1;02.01.2027;Brücke, klein\n;;\n2;25.12.2027;X\n3;;",
        "sep=|\nName|When\nA|1/2/27\nB|12/25/27",
        "January 2, 2027\nDecember 25, 2027",
        "\"Jan 2, 2027\",A\n\"Dec 25, 2027\",B\n\n* subject to change",
        "Updated:\t2026-11-30\nHoliday\tDate\nMay Day\t2 Jan 2027\nHoliday\tDate\nX\t25-Dec-27\nTotal\t2",
        "Date,Day\n01/02/2027,Saturday\n2027-12-25,Saturday",
        "Date (MM/DD/YYYY)\n01/02/2027\n25 Dec 2027",
        "Date,Name\n2027\n2027-01-02,A\nSecond half of 2027\n2027-12-25,B",
        "Name,2027,2027 (winter)\nA,2027-01-02,\nB,,2027-12-25",
        "List as of,2026-11-15\nName,Date\nJanuary\nA,2 Jan 2027 (observed)\nB,2027-12-25\nLast updated:,2026-11-15\n\nSubject to change",
        "From,To\n2027-01-02,\n2027-12-25,2027-12-25",
    ] {
        assert_eq!(read_dates(file), SAMPLE_DATES, "{file}");
    }
    assert_eq!(
        read_dates("Start date,End date\n2027-12-31,2028-01-02"),
        "2027-12-31 2028-01-01 2028-01-02"
    );
    let notes =
        Calendar::read(b"Our holidays\nDate\n25/12/2027\n01/02/2027", &CalendarOptions::default())
            .unwrap()
            .notes;
    assert!(
        notes[0].contains("Our holidays") && notes[1].contains("dmy, as \"25/12/2027\""),
        "{notes:?}"
    );
}

#[test]
fn ambiguous_or_invalid_content_is_rejected_with_its_cell() {
    for (file, cause) in [
        (
            "Date\n\n01/02/2027\n03/03/2027",
            "cell A3 could be 2027-02-01 or 2027-01-02, and nothing in the file determines which; set date_order",
        ),
        ("25/12/27", "set date_order to dmy or ymd"),
        (
            "25/12/2027\n01/02/2027\n12/26/2027",
            "in cell A1 and \"12/26/2027\" in cell A3 have day and month in different orders",
        ),
        (
            "31/02/2027\n2027-01-02",
            "cell A1 has \"31/02/2027\", which is not a date: there is no such date",
        ),
        ("Date,Name\nTBD,Diwali\n2027-01-02,A", "cell A2 has \"TBD\""),
        ("Date\nTBD\n2027-01-02", "cell A2 has \"TBD\""),
        ("Date,Name\n2027-01-02,A\n,Diwali", "cell A3 has no date, but its row has \"Diwali\""),
        ("Date,Name\n2027-01-02,A\n#REF!,B", "cell A3"),
        ("Date\n1 Jan\n25 Dec", "cell A2 has \"1 Jan\", which is not a date: it has no year"),
        ("Date\n46389", "give the cell a date format"),
        (
            "Date,Observed\n2027-12-25,2027-12-27",
            "A (\"Date\") and B (\"Observed\"); set date_column",
        ),
        ("From,To\n2027-12-25,2027-01-02", "ends before it begins"),
        ("From,To\n2027-12-24,28 Dec", "cell B2 has \"28 Dec\""),
        ("Name,2027,2028\nA,2027-01-01,1 Jan", "cell C2 has \"1 Jan\""),
        ("Name,When\nA,1 Jan 2027 or later\nB,2027-01-26", "cell B2"),
        ("A,TBD\nB,2027-01-26", "cell B1"),
        ("Name,Date\n*Eid,soon\nB,2027-12-25", "cell B2"),
        ("Date,Day\n2027-01-05,Saturday", "not a Saturday"),
        ("2027-01-01,\"New Year\n2027-01-26,B\n", "line 1: a cell opens a quote"),
        ("Name,Start date,Days\nA,2027-02-06,7", "cell C2 states a duration of 7 days"),
        ("Name,Date,Date\nA,2027-12-24,2027-12-28", "set date_column"),
        ("Name\nChristmas", "the file has no dates"),
        ("", "the file has no dates"),
        ("D\0a\0t\0e\0", "UTF-8"),
    ] {
        assert!(read_dates(file).contains(cause), "{file}: {}", read_dates(file));
    }
}

#[test]
fn date_order_and_date_column_resolve_ambiguities() {
    let mdy_options = CalendarOptions::new(Some(DateOrder::Mdy), None, TableOptions::default());
    assert_eq!(read_dates_with("01/02/2027\n2027-12-25", &mdy_options), SAMPLE_DATES);
    assert!(
        read_dates_with("25/12/2027", &mdy_options).contains("not a date if date_order is mdy")
    );
    for column in ["observed", "b"] {
        let options = CalendarOptions::new(None, Some(column.into()), TableOptions::default());
        assert_eq!(read_dates_with("Date,Observed\n2027-12-25,2027-12-27", &options), "2027-12-27");
    }
}

#[test]
fn a_workbook_gives_its_dates_and_no_other_values() {
    let file = build_workbook(|workbook| {
        workbook.add_worksheet().write(0, 0, "Ask the office about these").unwrap();
        workbook.add_worksheet().set_name("Later").unwrap().write(0, 3, "1 Jan 2028").unwrap();
        workbook.add_worksheet().set_hidden(true).write(0, 0, "2026-01-01").unwrap();
    });
    assert_eq!(read_dates(&file), format!("{SAMPLE_DATES} 2028-01-01"));
    let mut options = CalendarOptions::default();
    options.table.sheet = Some("later".into());
    assert_eq!(read_dates_with(&file, &options), "2028-01-01");

    let mut archive = ZipArchive::new(Cursor::new(build_workbook(|_| ()))).unwrap();
    let with_1904_epoch = build_zip((0..archive.len()).map(|index| {
        let mut part = archive.by_index(index).unwrap();
        let mut text = String::new();
        part.read_to_string(&mut text).unwrap();
        let text = text.replace("<workbookPr ", "<workbookPr date1904=\"1\" ");
        (part.name().unwrap().into(), text.replace("46389.5", "44927").replace("46746", "45284"))
    }));
    assert_eq!(read_dates(with_1904_epoch), SAMPLE_DATES);

    for (value, format, expected_text) in
        [(0.5, "hh:mm", "a time of day"), (46_400.0, "[h]:mm", "a duration"), (7.0, "d/m/yy", "7")]
    {
        let in_other_column =
            build_workbook(|workbook| write_number(get_first_sheet(workbook), 3, 3, value, format));
        assert_eq!(read_dates(in_other_column), SAMPLE_DATES);
        let in_date_column =
            build_workbook(|workbook| write_number(get_first_sheet(workbook), 5, 1, value, format));
        assert!(
            read_dates(in_date_column)
                .starts_with(&format!("cell B6 of sheet `Sheet1` has {expected_text:?}"))
        );
    }
    let in_own_row =
        build_workbook(|workbook| write_number(get_first_sheet(workbook), 4, 1, 0.5, "hh:mm"));
    let notes = Calendar::read(&in_own_row, &CalendarOptions::default()).unwrap().notes;
    assert!(notes[1].contains("cell B5 of sheet `Sheet1` is skipped"), "{notes:?}");
    let pasted = build_workbook(|workbook| {
        let sheet = get_first_sheet(workbook);
        write_number(sheet, 5, 1, 46_392.0, "mm/dd/yyyy");
        sheet.write(3, 1, "26/01/2027").unwrap();
    });
    assert!(read_dates(pasted).contains("is probably 2027-05-01"));
    assert_eq!(read_dates(build_template()), "");
}

#[test]
fn an_oversized_or_damaged_workbook_is_rejected() {
    let format_row = |row_count: u32, column_count: u32, attributes: &str| {
        format!(
            r#"<table:table-row table:number-rows-repeated="{row_count}"><table:table-cell table:number-columns-repeated="{column_count}" {attributes}/></table:table-row>"#
        )
    };
    let date_cell = r#"office:value-type="date" office:date-value="2027-12-25""#;
    let empty_rows = format_row(1_048_000, 16_384, "");
    assert_eq!(read_dates(build_ods(&(format_row(1, 1, date_cell) + &empty_rows))), "2027-12-25");
    let with_distant_cell =
        build_workbook(|workbook| drop(get_first_sheet(workbook).write(1_048_575, 16_383, "x")));
    for (file, cause) in [
        (build_ods(&format_row(9_000, 9_000, date_cell)), "too large"),
        (
            build_ods(&(format_row(1, 90, date_cell) + &empty_rows + &format_row(1, 1, date_cell))),
            "too large",
        ),
        (build_zip([("xl/workbook.xml".into(), " ".repeat(17 << 20))]), "too large"),
        (vec![b'1'; 3 << 20], "limit is 2 MiB"),
        ("2027-01-01,".repeat(300).into_bytes(), "limit of 256 filled cells"),
        (with_distant_cell, "cell B1048576"),
        (build_workbook(|_| ())[..2_000].into(), "damaged"),
        ([&b"\xd0\xcf\x11\xe0"[..], &[0xff; 2_000]].concat(), "damaged"),
    ] {
        assert!(read_dates(&file).contains(cause), "{}", read_dates(&file));
    }
}

#[test]
fn start_and_end_columns_give_every_day_of_a_range() {
    let expected = "2027-01-01 2027-01-02 2027-01-03 2027-05-01";
    let create_file = |headings| {
        format!("Id;{headings};Name\n1;2027-01-01;2027-01-03;New Year\n2;2027-05-01;;Labour Day\n")
    };
    for headings in [
        "StartDate;EndDate",
        "startDate;endDate",
        "START_DATE;END_DATE",
        "STARTDATE;ENDDATE",
        "DateFrom;DateTo",
        "Startdatum;Enddatum",
        "Beginn;Ende",
        "Date de début;Date de fin",
        "First day;Last day",
        "Date;EndDate",
    ] {
        assert_eq!(read_dates(create_file(headings)), expected, "{headings}");
    }
    assert_eq!(read_dates("EndDate,StartDate\n2027-01-03,2027-01-01\n,2027-05-01"), expected);
    for headings in ["Date;Moved to", "Date;Last updated", "Start;Return to work"] {
        assert!(read_dates(create_file(headings)).contains("set date_column"), "{headings}");
    }
    let outlook = "Subject,Start Date,Start Time,End Date,End Time\n\
        A,12/24/2027,12:00:00 AM,12/26/2027,12:00:00 AM\nB,12/30/2027,12:00:00 AM,12/31/2027,12:00:00 PM";
    assert_eq!(read_dates(outlook), "2027-12-24 2027-12-25 2027-12-30 2027-12-31");
    let create_column_options =
        |name: &str| CalendarOptions::new(None, Some(name.into()), TableOptions::default());
    assert_eq!(
        read_dates_with(create_file("StartDate;EndDate"), &create_column_options("StartDate")),
        expected
    );
    assert!(read_dates(create_file("Alku;Loppu")).contains("as in B,C"));
    assert_eq!(
        read_dates_with(create_file("Alku;Loppu"), &create_column_options("Alku,Loppu")),
        expected
    );
}

#[test]
fn dates_before_1970_are_read() {
    for early_date in ["1960/1/1", "19600101", "1 Jan 1960", "01.01.1960", "1960年1月1日"] {
        assert_eq!(
            read_dates(format!("Date,Name\n{early_date},New Year\n2027/1/1,New Year\n")),
            "1960-01-01 2027-01-01"
        );
    }
    let typed = build_workbook(|workbook| {
        write_number(get_first_sheet(workbook), 3, 1, 21_916.0, "yyyy-mm-dd")
    });
    assert_eq!(read_dates(typed), "1960-01-01 2027-12-25");
}

#[test]
fn a_source_line_below_the_dates_is_skipped_with_a_note() {
    for footer in [
        ",\nFonte: exemplo,",
        "Fonte: exemplo,",
        "\nQuelle:,Ministerium",
        "\nKaynak: örnek",
        "\nhttps://example.test/days",
        "\n© Example",
        "\nApproved on,2027-01-12",
        "\nSource: the ministry,2026-11-30",
        "\nSource: the ministry\nDates may still change",
    ] {
        let file =
            format!("Data,Feriado\n21/04/2027,Tiradentes\n07/09/2027,Independência\n{footer}\n");
        assert_eq!(read_dates(&file), "2027-04-21 2027-09-07", "{footer}");
        let notes = Calendar::read(file.as_bytes(), &CalendarOptions::default()).unwrap().notes;
        assert!(notes.iter().any(|note| note.contains("is skipped")), "{notes:?}");
    }
}

#[test]
fn a_formula_with_no_stored_result_is_rejected_with_its_cell() {
    let format_text_cell = |reference: &str, text: &str| {
        format!(r#"<c r="{reference}" t="inlineStr"><is><t>{text}</t></is></c>"#)
    };
    let rows = [
        format_text_cell("A1", "Date"),
        format_text_cell("A2", "2027-01-01"),
        r#"<c r="A3"><f>A2+1</f><v/></c>"#.into(),
    ];
    let xlsx = build_xlsx_from_xml(&rows.map(|cell| format!("<row>{cell}</row>")).concat());
    let placeholder =
        build_workbook(|workbook| drop(get_first_sheet(workbook).write_formula(6, 1, "=B6+1")));
    let cells = [
        r#"office:value-type="date" office:date-value="2027-12-25""#,
        r#"table:formula="of:=[.A1]+1""#,
    ];
    let ods = build_ods(
        &cells
            .map(|cell| format!("<table:table-row><table:table-cell {cell}/></table:table-row>"))
            .concat(),
    );
    for (file, cell) in [(xlsx, "cell A3"), (placeholder, "cell B7"), (ods, "cell A2")] {
        let message = read_dates(file);
        assert!(message.starts_with(cell) && message.contains("no stored result"), "{message}");
    }
}

#[test]
fn the_table_options_apply_to_a_calendar() {
    let utf16: Vec<_> =
        "\u{feff}Date\n2027-01-02\n2027-12-25".encode_utf16().flat_map(u16::to_le_bytes).collect();
    assert_eq!(read_dates(utf16), SAMPLE_DATES);
    assert_eq!(read_dates(b"Datum;Name\n02.01.2027;Br\xfccke\n25.12.2027;X"), SAMPLE_DATES);

    let mut options = CalendarOptions::default();
    options.table.encoding = Some("windows-1252".parse().unwrap());
    options.table.delimiter = Some(":".parse().unwrap());
    options.table.header_row = 2.try_into().ok();
    options.table.skip_rows = vec![-1];
    assert_eq!(
        read_dates_with(b"2026-01-01\nDatum:Name\n1. M\xe4rz 2027:A\nTBD:B\n", &options),
        "2027-03-01"
    );
}
