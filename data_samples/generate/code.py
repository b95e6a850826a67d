"""Grammars of text that looks like source code. None of it is meant to run."""

from data_samples.generate.grammar import Grammar, options

PYTHON: Grammar = {
    "document": ["«import*3»«function*4»", "«import*2»\n\nclass «Name»«Name»:«method*5»"],
    "import": options("import «name»\n|from «name» import «action»_«name»\n"),
    "function": ["\n\ndef «action»_«name»(«name», «name»=«n»):\n«statement*5»    return «value»\n"],
    "method": ["\n    def «action»(self, «name»):\n        self.«name» = «value»\n        return «value»\n"],
    "statement": [
        "    «name» = «value»\n",
        "    for «name» in «value»:\n        «name».append(«value»)\n",
        "    if «name» is None:\n        «name» = «value»\n",
        '    if len(«name») > «n»:\n        raise ValueError(f"bad «name»: {«name»}")\n',
        "    with open(«name») as «name»:\n        «name» = «value»\n",
        "    # «action» the «name» before the «name»\n",
    ],
    "value": options(
        "«name»|«action»_«name»(«value»)|«name»[«n»]|«name» + «n»|[«name» for «name» in «name»]"
    ),
}

SHELL: Grammar = {
    "document": ["#!/bin/sh\n«command*14»"],
    "command": [
        'echo "«action» $«name»"\n',
        'grep -«flag» "«name»" «file» | «filter» > «file»\n',
        "«name»=$(cat «file» | «filter»)\n",
        'if [ -f «file» ]; then\n  cp -«flag» «file» "$«name»"\nfi\n',
        'for «name» in «name»/*; do\n  «filter» "$«name»" || exit «n»\ndone\n',
        "mkdir -p «name»/«name» && cd «name»\n",
    ],
    "file": options("«name».txt|«name»/«name».log|$«name»/«name».csv"),
    "filter": options("sort -«flag»|head -n «n»|wc -l|sed 's/«name»/«name»/g'|cut -d, -f«n»"),
    "flag": list("rnvfiu"),
}

JAVASCRIPT: Grammar = {
    "document": ['const «name» = require("./«name»");\n«function*4»\nmodule.exports = { «action»«Name» };\n'],
    "function": options(
        "\nfunction «action»«Name»(«name», «name») {\n«statement*5»}\n"
        "|\ndocument.addEventListener('«action»', («name») => {\n«statement*3»});\n"
    ),
    "statement": [
        "  const «name» = «value»;\n",
        "  if («name» === undefined) return «value»;\n",
        "  console.log(`«name»: ${«value»}`);\n",
        "  «name».forEach((«name») => «name».push(«value»));\n",
    ],
    "value": options("«name».«name»|«action»«Name»(«value»)|«n»|«name».map((x) => x.«name»)|{ «name»: «n» }"),
}

TYPESCRIPT: Grammar = JAVASCRIPT | {
    "document": ['import { «Name» } from "./«name»";\n«declaration*5»'],
    "declaration": [
        "\nexport interface «Name»«Name» {\n«member*5»}\n",
        "\nexport async function «action»«Name»(«name»: «type»): Promise<«type»> {\n«statement*3»}\n",
        "\ntype «Name» = «type» | «type»;\n",
    ],
    "member": options("  «name»: «type»;\n|  readonly «name»?: «type»;\n"),
    "type": options("string|number|«Name»|boolean|«Name»[]|Record<string, «Name»>"),
}

MARKDOWN: Grammar = {
    "document": ["# «Name» «name»\n«section*4»"],
    "section": ["\n## How to «action» a «name»\n«block*3»"],
    "block": [
        "\nUse `«action»_«name»` to «action» the **«name»** of each «name». See [«name»](«name».md).\n",
        "\n«bullet*5»",
        "\n```sh\n«name» «action» --«name» «n»\n```\n",
        "\n| «Name» | Default |\n|---|---|\n«cells*4»",
    ],
    "bullet": options("- «Name»: «action» the «name»\n|- [ ] «action» every «name» first\n"),
    "cells": ["| `«name»` | «n» |\n"],
}

GO: Grammar = {
    "document": ['package «name»\n\nimport "«name»"\n«declaration*4»'],
    "declaration": [
        "\nfunc («name» *«Name») «action»«Name»(«name» «type») error {\n«statement*4»\treturn nil\n}\n",
        "\ntype «Name» struct {\n«member*5»}\n",
    ],
    "statement": [
        "\t«name», err := «action»«Name»(«name»)\n\tif err != nil {\n\t\treturn err\n\t}\n",
        "\tfor _, «name» := range «name» {\n\t\t«name» <- «name»\n\t}\n",
        "\tdefer «name».«action»(«n»)\n",
    ],
    "member": ["\t«Name» «type»\n"],
    "type": options("string|int64|[]byte|*«Name»|map[string]«Name»|chan «Name»"),
}

RUST: Grammar = {
    "document": ["use crate::«name»::«Name»;\n«declaration*4»"],
    "declaration": [
        "\npub fn «action»_«name»(«name»: «type») -> Result<«type», Error> {\n"
        "«statement*4»    Ok(«name»)\n}\n",
        "\n#[derive(Debug, Clone)]\npub struct «Name» {\n«member*5»}\n",
    ],
    "statement": [
        "    let mut «name» = «Name»::«action»(&«name»)?;\n",
        "    let «name»: «type» = «name».iter().map(|x| x.«name»).collect();\n",
        "    match «name» {\n        Some(«name») => «action»(«n»),\n"
        "        None => «action»(«name»),\n    }\n",
    ],
    "member": ["    pub «name»: «type»,\n"],
    "type": options("usize|&str|Vec<«Name»>|Option<«Name»>|u32|&mut «Name»"),
}

C: Grammar = {
    "document": ['#include "«name».h"\n«define*3»«function*4»'],
    "define": ["#define MAX_«name» «n»\n"],
    "function": [
        "\nstatic int «name»_«action»(«type»«name», «type»«name»)\n{\n«statement*5»\treturn «n»;\n}\n"
    ],
    "statement": [
        "\t«name»->«name» = «name»[«n»];\n",
        "\tfor (int i = 0; i < «name»; i++)\n\t\t«name»[i] ^= «name» << «n»;\n",
        "\t«type»«name» = malloc(«n» * sizeof(*«name»));\n",
        "\tif (!«name»)\n\t\tgoto «action»;\n",
        "\t/* «action» the «name» */\n",
    ],
    "type": options("char *|size_t |struct «name» *|const void *|unsigned "),
}
