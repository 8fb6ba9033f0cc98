//! Workbooks of items.

use rust_xlsxwriter::{Format, Formula, Workbook};

use crate::{
    assert_rejected,
    builders::{build_ods, build_xls, build_xlsx_from_xml, build_zip, get_first_sheet},
    read_items, read_items_with,
};

const REGIONS: &str = r#"{"region":"North","units":"4"} {"region":"South","units":"6"}"#;

/// A title in A1, a header in B3:C3, and two rows below it.
fn build_xlsx(change: impl FnOnce(&mut Workbook)) -> Vec<u8> {
    let mut workbook = Workbook::new();
    let sheet = workbook.add_worksheet();
    sheet.write(0, 0, "Sales").unwrap();
    sheet.write_column(2, 1, ["region", "North", "South"]).unwrap();
    sheet.write(2, 2, "units").unwrap().write_column(3, 2, [4, 6]).unwrap();
    change(&mut workbook);
    workbook.save_to_buffer().unwrap()
}

#[test]
fn each_workbook_format_gives_the_items_of_the_csv_file() {
    let with_total = build_xlsx(|workbook| {
        let sheet = get_first_sheet(workbook).write(5, 1, "Total").unwrap();
        sheet.write_formula(5, 2, Formula::new("=SUM(C4:C5)").set_result("10")).unwrap();
        workbook.add_worksheet();
        workbook
            .add_worksheet()
            .set_name("Read me")
            .unwrap()
            .write(0, 0, "Exported today")
            .unwrap();
        workbook.add_worksheet().set_hidden(true).write(0, 0, "lookup").unwrap();
    });
    let strings = ["region", "units", "North", "4", "South", "6"];
    let xls = build_xls(&strings, (0..6).map(|index| (index / 2, index % 2, index.into())), 1);
    let ods_rows = strings.chunks(2).map(|row| {
        let cells = row.iter().map(|text| format!(r#"<table:table-cell office:value-type="string"><text:p>{text}</text:p></table:table-cell>"#));
        format!("<table:table-row>{}</table:table-row>", cells.collect::<String>())
    });
    for file in [build_xlsx(|_| ()), with_total, xls, build_ods(&ods_rows.collect::<String>())] {
        assert_eq!(read_items(file), REGIONS);
    }
}

#[test]
fn typed_cells_become_text_that_does_not_depend_on_the_locale() {
    for (value, format, expected) in [
        (1200.0, "#,##0.00", "1200"),
        (0.1 + 0.2, "General", "0.3"),
        (-0.000_012_5, "General", "-0.0000125"),
        (123_456_789_012_345.0, "General", "123456789012345"),
        (0.15, "0%", "0.15"),
        (7.0, "000", "007"),
        (46_389.0, "dd/mm/yyyy", "2027-01-02"),
        (46_389.395_833_333_336, "m/d/yy h:mm", "2027-01-02T09:30:00"),
        (0.75, "h:mm", "18:00:00"),
        (1.5, "[h]:mm", "36:00:00"),
    ] {
        let file = build_xlsx(|workbook| {
            let format = Format::new().set_num_format(format);
            get_first_sheet(workbook).write_number_with_format(4, 2, value, &format).unwrap();
        });
        assert_eq!(read_items(file), REGIONS.replace('6', expected));
    }
    let file = build_xlsx(|workbook| drop(get_first_sheet(workbook).write(4, 2, true)));
    assert_eq!(read_items(file), REGIONS.replace('6', "TRUE"));
}

#[test]
fn several_sheets_are_rejected_until_the_sheet_option_is_set() {
    let file = build_xlsx(|workbook| {
        drop(workbook.add_worksheet().set_name("Other").unwrap().write_column(
            0,
            0,
            ["name", "Ada"],
        ))
    });
    assert_rejected(&read_items(&file), &["--sheet", "`Other`, `Sheet1`"]);
    let read_sheet =
        |name: &str| read_items_with(&file, |options| options.sheet = Some(name.into()));
    assert_eq!(read_sheet("sheet1"), REGIONS);
    assert_eq!(read_sheet("Other"), r#"{"name":"Ada"}"#);
    assert_rejected(&read_sheet("Third"), &["no sheet `Third`"]);
}

#[test]
fn a_formula_with_no_usable_result_is_rejected_with_its_cell() {
    for (formula, cause) in [
        (Formula::new("=C4+2"), "no stored result"),
        (Formula::new("=1/0").set_result("#DIV/0!"), "#DIV/0!"),
    ] {
        let file =
            build_xlsx(|workbook| drop(get_first_sheet(workbook).write_formula(4, 2, formula)));
        assert_rejected(&read_items(file), &["cell C5", cause]);
    }
}

#[test]
fn a_small_file_that_expands_past_a_limit_is_rejected() {
    let long_text = "x".repeat(32_000);
    let repeat_cell = |count: u32, content: &str| {
        build_ods(&format!(
            r#"<table:table-row table:number-rows-repeated="{count}"><table:table-cell office:value-type="string"><text:p>{content}</text:p></table:table-cell></table:table-row>"#
        ))
    };
    for (file, cause) in [
        (build_xls(&["a", &long_text], (0..60_000).map(|row| (row, 0, 1)), 1), "256 MiB of text"),
        (build_xls(&["a"], [(0, 0, 0), (65_535, 255, 0)], 1), "an area of"),
        (build_xls(&["a"], (0..1_000).map(|row| (row, 0, 0)), 9), "sheets overlap"),
        (
            build_xlsx_from_xml(&r#"<row><c t="s"><v>0</v></c></row>"#.repeat(9_000)),
            "256 MiB of text",
        ),
        (build_xlsx_from_xml(&" ".repeat(2 << 20)), "between two tags"),
        (build_zip([("xl/styles.xml".into(), "<xf/>".repeat(400_000))]), "tags in xl/styles.xml"),
        (repeat_cell(9_000_000, "a"), "an area of"),
        (repeat_cell(60_000, r#"<text:s text:c="30000"/>"#), "256 MiB of text"),
        ([&b"PK\x03\x04"[..], &vec![0; 65 << 20]].concat(), "64 MiB"),
    ] {
        assert_rejected(&read_items(file), &[cause]);
    }
}
