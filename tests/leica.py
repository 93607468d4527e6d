def leica_xml(size, origin, mpp, glass_nm):
    """What makes a tiled TIFF an SCN scan of `size` px, at `origin` on the glass."""
    (w, h), nm = size, round(1000 * mpp)
    return f"""<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="{glass_nm[0]}" sizeY="{glass_nm[1]}"><barcode>eA==</barcode><image>
<creationDate>2020-01-01T00:00:00Z</creationDate><device model="synthetic" version="1"/>
<pixels sizeX="{w}" sizeY="{h}"><dimension sizeX="{w}" sizeY="{h}" r="0" ifd="0"/></pixels>
<view sizeX="{w * nm}" sizeY="{h * nm}" offsetX="{origin[0] * nm}" offsetY="{origin[1] * nm}"/>
<scanSettings><objectiveSettings><objective>{10 / mpp:g}</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""
