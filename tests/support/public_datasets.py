"""The file names and label sheets of the public datasets."""

from openpyxl import Workbook


def create_numbered_files(pattern, last, first=1):
    return dict.fromkeys(map(pattern.format, range(first, last + 1)), "")


def create_papila_rows(diagnoses):
    header = [["", "Age", "Diagnosis", "IOP", ""], ["", "Age", "Diagnosis", "Pneumatic", "Perkins"], ["ID"]]
    return header + [[f"#{number:03}", 50, value, 20] for number, value in enumerate(diagnoses, start=1)]


DATASET_FILES = {
    "acrima": create_numbered_files("Database/Images/Im{:03}_ACRIMA.jpg", 309)
    | create_numbered_files("Database/Images/Im{}_g_ACRIMA.jpg", 705, 310),
    "hrf": {
        name: ""
        for pattern in ("images/{:02}_g.jpg", "images/{:02}_h.jpg", "images/{:02}_dr.JPG", "manual1/{:02}_g.tif")
        for name in create_numbered_files(pattern, 15)
    },
    "drishti": create_numbered_files("Drishti-GS1_files/Training/Images/drishtiGS_{:03}.png", 101)
    | create_numbered_files(
        "Drishti-GS1_files/Training/GT/drishtiGS_{0:03}/SoftMap/drishtiGS_{0:03}_ODsegSoftmap.png", 2
    )
    | {
        "Drishti-GS1_files/notching.xlsx": [["Image ID", "Normal/Glaucomatous"], [1, "N"]],
        "Drishti-GS1_files/Drishti-GS1_diagnosis.xlsx": [
            ["", "Drishti-GS1 diagnoses"],
            [],
            ["", "Drishti-GS File", "Patient ID", "Marking", "", "", "", "", "Total"],
            ["", "", "", *(f"Expert {number}" for number in range(1, 6))],
            *(
                ["", f"drishtiGS_{n:03}'", 900 + n % 68, *5 * [1], "Glaucomatous" if n <= 70 else "Normal"]
                for n in range(1, 102)
            ),
        ],
    },
    "hygd": create_numbered_files("hygd-1.1.0/Images/{}_0.jpg", 746, 0)
    | {
        "hygd-1.1.0/Labels.csv": "Image Name,Patient,Label,Quality Score,\n"
        + "".join(f"{n}_0.jpg,{n},GON{'+-'[n >= 548]},5,\n" for n in range(747))
    },
    "kim": create_numbered_files("processed_data/early_glaucoma/{}.png", 289)
    | create_numbered_files("processed_data/advanced_glaucoma/{}.png", 467)
    | create_numbered_files("processed_data/normal_control/{}.png", 788),
    "papila": create_numbered_files("PapilaDB/FundusImages/RET{:03}OD.jpg", 244)
    | create_numbered_files("PapilaDB/FundusImages/RET{:03}OS.jpg", 244)
    | create_numbered_files("PapilaDB/ExpertsSegmentations/ImagesWithContours/Opht_cont_RET{:03}OD.jpg", 2)
    | {
        "PapilaDB/ClinicalData/patient_data_od.xlsx": create_papila_rows(87 * [1] + 157 * [0]),
        "PapilaDB/ClinicalData/patient_data_os.xlsx": create_papila_rows(176 * [0] + 68 * [2]),
    },
    "rim-one-r2": create_numbered_files("Normal/Im{:03}.jpg", 255)
    | create_numbered_files("Glaucoma and glaucoma suspicious/Im{}.jpg", 455, 256),
    "rim-one-dl": {
        name: ""
        for partition in ("by_hospital", "randomly")
        for split, label, last in (("training", "glaucoma", 172), ("test", "normal", 313))
        for name in create_numbered_files(f"partitioned_{partition}/{split}_set/{label}/r2_Im{{}}.png", last)
    },
    "sjchoi86-hrf": create_numbered_files("dataset/1_normal/NL_{:03}.png", 300)
    | create_numbered_files("dataset/2_glaucoma/Glaucoma_{:03}.png", 101)
    | create_numbered_files("dataset/2_cataract/cataract_{:03}.png", 2),
    "origa": create_numbered_files("Images/{:03}.jpg", 650)
    | {"OrigaList.csv": "Eye,Filename,Glaucoma\n" + "".join(f"OD,{n:03}.jpg,{int(n <= 168)}\n" for n in range(1, 651))},
    "dr-hagis": create_numbered_files("DRHAGIS/Fundus_Images/{}.jpg", 40)
    | create_numbered_files("DRHAGIS/Mask_images/{}_mask_orig.png", 40),
}


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            (directory / name).write_text(content)
        else:
            workbook = Workbook()
            for row in content:
                workbook.active.append(row)
            workbook.save(directory / name)
