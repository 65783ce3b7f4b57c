import { readFileSync } from "node:fs";
import js from "@eslint/js";
import globals from "globals";

const typed = JSON.parse(readFileSync(new URL("tsconfig.json", import.meta.url), "utf8"));

export default [
  { ignores: ["**/*", "!ampexplore/", "!ampexplore/**/", ...typed.files.map((file) => `!${file}`)] },
  { ...js.configs.recommended, files: typed.files, languageOptions: { globals: globals.browser } },
];
