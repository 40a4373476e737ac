<?xml version="1.0" encoding="utf-8"?>
<annotation verified="yes">
  <filename>a.png</filename>
  <size>
    <width>32</width>
    <height>16</height>
    <depth>3</depth>
  </size>
  <object>
    <name>cat</name>
    <difficult>0</difficult>
    <bndbox><xmin>12</xmin><ymin>4</ymin><xmax>20</xmax><ymax>12</ymax></bndbox>
  </object>
  <object>
    <name>café table</name>
    <difficult>1</difficult>
    <bndbox><xmin>6.0</xmin><ymin>4</ymin><xmax>10</xmax><ymax>8</ymax></bndbox>
  </object>
</annotation>
