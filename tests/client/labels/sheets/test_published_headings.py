"""The headings of published datasets. The rows are invented: `a` has glaucoma and `b` does not."""

import pytest

from support.label_sheets import GLAUCOMA, NORMAL, apply_proposal, create_site, read_labels, read_patients

EXPECTED = {"a.jpg": GLAUCOMA, "b.jpg": NORMAL}
SHEETS = {
    "REFUGE": "ID,ImgName,Label(Glaucoma=1),Fovea_X,Fovea_Y\n1,a.jpg,1,810.5,770.2\n2,b.jpg,0,790.1,800.9",
    "AIROGS": "challenge_id,class\na,RG\nb,NRG",
    "JustRAIGS": "Eye ID;Final Label;Fellow Eye ID;Age;Label G1;Label G2;G1 ANRS\na;RG;b;61;RG;U;1\nb;NRG;a;61;RG;NRG;",
    "Chaksu": "Images,Expert.1,Expert.2,Majority Decision\na.jpg-a-1.jpg,NORMAL,GLAUCOMA,GLAUCOMA\n"
    "b.jpg-b-1.jpg,GLAUCOMA,NORMAL,NORMAL",
    "ODIR": "ID,Patient Age,Patient Sex,Left-Fundus,Right-Fundus,Left-Diagnostic Keywords,Right-Diagnostic Keywords,"
    "N,D,G,C\n0,69,Female,a.jpg,b.jpg,glaucoma,normal fundus,0,0,1,0",
}
AMBIGUOUS_SHEETS = {
    "SMDG": "types,fundus,names,type_expanded,isColor,patient_id,eye,sex\n1,/full-fundus/a.jpg,a,,1,,OD,F\n"
    "0,/full-fundus/b.jpg,b,,1,,,M",
    "BRSET": "image_id,patient_id,camera,exam_eye,diabetes,optic_disc,diabetic_retinopathy,increased_cup_disc,other\n"
    "a,1,Canon CR,1,yes,2,0,1,0\nb,1,Canon CR,2,yes,1,1,0,0",
}


@pytest.mark.parametrize("name", SHEETS)
def test_sheet_is_read(tmp_path, name):
    assert read_labels(create_site(tmp_path, EXPECTED, SHEETS[name])) == EXPECTED
    assert read_patients(tmp_path) == (["ab"] if name in ("JustRAIGS", "ODIR") else [])


@pytest.mark.parametrize("name", AMBIGUOUS_SHEETS)
def test_proposed_settings_read_sheet(tmp_path, name):
    apply_proposal(create_site(tmp_path, EXPECTED, AMBIGUOUS_SHEETS[name]), r"labels\.csv.*The columns are")
    assert read_labels(tmp_path) == EXPECTED
