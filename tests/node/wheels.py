import zipfile


def package_index(folder, name="labtool"):
    """The URL of an index whose one package has a function `answer`, and a command that prints it."""
    project, info = folder / "index" / name, f"{name}-1.0.dist-info"
    project.mkdir(parents=True)
    files = {
        f"{name}.py": "def answer():\n    return 42\n\n\ndef main():\n    print(answer())\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        f"{info}/RECORD": "",
    }
    wheel = project / f"{name}-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in files.items():
            archive.writestr(path, text)
    (project / "index.html").write_text(f'<!DOCTYPE html><a href="{wheel.name}">{wheel.name}</a>')
    return project.parent.as_uri()
